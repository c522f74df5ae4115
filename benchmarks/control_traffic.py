"""Control messages in simulated jobs of 64 to 1,024 ranks: python benchmarks/control_traffic.py

Each cell has the messages, those over n log2 n, and the simulated seconds until the outcome.
"""

import math
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import simulation

SIZES = (64, 256, 1024)

print(f"{'':30}", *(f"{size:>24}" for size in SIZES))
for scenario in simulation.SCENARIOS:
    cells = []
    for size in SIZES:
        messages, seconds = scenario(size)
        cells.append(f"{messages:,} ({messages / size / math.log2(size):.2f}) {seconds:.2f} s")
    print(f"{scenario.__name__:30}", *(f"{cell:>24}" for cell in cells), flush=True)
