from rolemaker.launch import LaunchConfig, run

config = LaunchConfig(["echo", "hello"], no_python=True, servers=1, workers=2)
assert run(config) == 0
