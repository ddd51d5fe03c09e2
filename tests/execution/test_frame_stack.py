import resource

from neuri.util.frame_stack import call_with_room


def descend(depth):
    return depth and descend(depth - 1) + 1


def test_deep_calls_touch_no_new_memory_each_time():
    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        assert sum(descend(600) for _ in range(2000)) == 600 * 2000
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # Without room, each descent crosses several blocks, and each block is new memory.
    assert call_with_room(page_faults) < 2000
