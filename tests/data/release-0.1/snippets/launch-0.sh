rolemaker launch --servers 2 --workers 6 job.py ARGUMENT...
rolemaker launch --nproc-per-node 8 --layout symmetric -m package.module
rolemaker launch --nnodes 2 --node-rank 0 --master-addr head --servers 2 job.py    # on "head"
rolemaker launch --nnodes 2 --node-rank 1 --master-addr head --workers 6 job.py    # on the other
