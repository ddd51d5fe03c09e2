"""MetaSchedule's loop schedules. A reproducer takes the text of these functions as it is."""

import os
from typing import Any


def meta_schedule() -> "Any":
    import sys
    import types

    # Importing the tensor intrinsics takes over half a minute, and none is used here.
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
    import tvm.s_tir.meta_schedule

    return tvm.s_tir.meta_schedule


def sampled(kernel: "Any", seed: int, threads: int) -> "Any":
    """One of the schedules that MetaSchedule would try, or None if it turns out invalid."""
    import tvm

    # For a CPU with VNNI or AVX-512 it would look for the intrinsics.
    target = tvm.target.Target({"kind": "llvm", "num-cores": threads})
    context = meta_schedule().TuneContext(
        kernel, target=target, space_generator="post-order-apply", rand_state=seed, num_threads=1
    )
    spaces = context.generate_design_space()
    schedule = spaces[seed % len(spaces)]
    schedule.enter_postproc()
    is_valid = all(step.apply(schedule) for step in context.space_generator.postprocs)
    return schedule if is_valid else None


def scheduled(module: "Any", seed: int, threads: int) -> "Any":
    """Give each kernel a random schedule, with no measuring."""
    import tvm

    for name, function in module.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc) and (found := sampled(function, seed, threads)):
            module[name] = found.mod["main"].without_attr("global_symbol")
    return module


def tune(module: Any, target: Any, folder: str, trials: int, threads: int) -> None:
    """Measure `trials` schedules of each kernel that the database lacks, and record them."""
    import numpy as np
    import tvm

    ms = meta_schedule()
    os.makedirs(folder, exist_ok=True)
    database = ms.database.JSONDatabase(work_dir=folder)
    for task in ms.relax_integration.extract_tasks(module, target):
        kernel = task.dispatched[0]
        workload, infos = (
            database.commit_workload(kernel),
            ms.arg_info.ArgInfo.from_entry_func(kernel),
        )
        arguments = [tvm.runtime.tensor(np.zeros(tuple(i.shape), str(i.dtype))) for i in infos]
        for seed in range(1 + len(database.get_top_k(workload, trials)), 1 + trials):
            if schedule := sampled(kernel, seed, threads):
                built = tvm.compile(schedule.mod, target).jit()
                seconds = built.time_evaluator("main", tvm.cpu(), number=3)(*arguments).mean
                record = ms.database.TuningRecord(
                    schedule.trace, workload, [seconds], target, infos
                )
                database.commit_tuning_record(record)
