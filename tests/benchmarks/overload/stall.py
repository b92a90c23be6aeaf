"""A backend that slows down or stops for a while, the same in virtual time and over real sockets."""


def run_time(work, started, stall_from, stall_until, stall_speed):
    """How long `work` takes from `started`, if during the stall runs go at `stall_speed` times their usual speed."""
    slow_from = max(started, stall_from)
    work_left, stall_left = work - (slow_from - started), stall_until - slow_from
    if work_left <= 0 or stall_left <= 0:
        return work
    time_in_stall = min(stall_left, work_left / stall_speed) if stall_speed else stall_left
    return work + time_in_stall * (1 - stall_speed)
