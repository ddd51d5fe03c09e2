"""Random loop schedules for TVM. A reproducer takes this function's text as it is."""

from typing import Any


def scheduled(module: "Any", seed: int) -> "Any":
    """Give each kernel one of the schedules that MetaSchedule would try, with no measuring."""
    import sys
    import types

    import tvm

    # Importing the tensor intrinsics takes over half a minute, and none is used here.
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))
    from tvm.s_tir.meta_schedule import TuneContext

    # For a CPU with VNNI or AVX-512 it would look for them.
    target = tvm.target.Target({"kind": "llvm", "num-cores": 2})
    module = tvm.relax.get_pipeline("zero")(module)
    for name, function in module.functions_items():
        if isinstance(function, tvm.tirx.PrimFunc):
            context = TuneContext(
                function,
                target=target,
                space_generator="post-order-apply",
                rand_state=seed,
                num_threads=1,
            )
            spaces = context.generate_design_space()
            schedule = spaces[seed % len(spaces)]
            schedule.enter_postproc()
            if all(step.apply(schedule) for step in context.space_generator.postprocs):
                module[name] = schedule.mod["main"].without_attr("global_symbol")
    return module
