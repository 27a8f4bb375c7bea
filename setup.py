"""Builds the C core.

An install from source goes on without it, and OpenSlide then reads the slides. A wheel that is made for other machines
must have it, so with CATTCTL_REQUIRE_CORE=1 the build fails if the core does not compile.
"""

import os
from pathlib import Path

from setuptools import Extension, setup

CORE = Path("cattctl/engine/slides/core")

setup(
    ext_modules=[
        Extension(
            "cattctl.engine.slides._core",
            sources=sorted(path.as_posix() for path in CORE.glob("*.c")),
            depends=[(CORE / "core.h").as_posix()],
            libraries=["jpeg"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_FILE_OFFSET_BITS", "64")],
            extra_compile_args=["-O3", "-std=gnu11", "-Wall", "-Wextra", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=os.environ.get("CATTCTL_REQUIRE_CORE") != "1",
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
