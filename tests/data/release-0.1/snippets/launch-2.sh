rolemaker launch --nnodes 2:4 --max-restarts 3 --rdzv-backend etcd --rdzv-endpoint etcd-host:2379 \
    --rdzv-id my-job --workers 4 examples/elastic.py /shared/checkpoint.json
