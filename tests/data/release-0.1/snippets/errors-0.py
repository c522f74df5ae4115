from rolemaker.testing import run


def count_workers(job):
    return job.world.all_reduce(int(job.is_worker()))


assert run(count_workers, 4, layout="symmetric", timeout=60) == [2, 2, 2, 2]
