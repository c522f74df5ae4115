export ROLEMAKER_SIZE=3 ROLEMAKER_RENDEZVOUS=127.0.0.1:29400   # rank 0's host, and a free port
for rank in 0 1 2; do ROLEMAKER_RANK=$rank python job.py & done; wait
