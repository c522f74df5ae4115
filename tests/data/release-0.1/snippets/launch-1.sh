rolemaker launch --nnodes 2 --node-rank 0 --master-addr head -n 4 \
    --layout 'server:1/node,evaluator:1,worker:*' job.py
