rolemaker bench -n 8            # or under any launcher: mpirun -n 8 rolemaker bench
rolemaker bench -n 8 --layout symmetric --group worker --collectives all_reduce \
    --sizes 64K,16M --dtype float64 --op max --json rows.json --csv rows.csv --plot rows.png
