"""Builds the C core. It is optional: without a compiler or libjpeg-turbo, OpenSlide reads every slide."""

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
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
