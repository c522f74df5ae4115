from rolemaker.cluster import LaunchInfo


def detect(env):
    if "MY_TASK" not in env:
        return None
    return LaunchInfo(int(env["MY_TASKS"]), int(env["MY_TASK"]), rendezvous=env["MY_HEAD"])
