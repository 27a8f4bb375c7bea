#!/usr/bin/env bash
# Builds libjpeg-turbo into /opt/libjpeg-turbo in a manylinux image, whose own package is the much older 1.5.
set -euo pipefail

version=3.2.0
sha256=6f30092cef9fb839779646608f4ee14ae3cbac989c47fa05e841b0841f09878e
name=libjpeg-turbo-$version

if [ "$(uname -m)" = x86_64 ]; then
  dnf install -y --enablerepo=powertools nasm # it assembles the SIMD code. Arm's is written in C
fi

cd "$(mktemp -d)"
curl --fail --location --remote-name "https://github.com/libjpeg-turbo/libjpeg-turbo/releases/download/$version/$name.tar.gz"
echo "$sha256  $name.tar.gz" | sha256sum --check
tar -xzf "$name.tar.gz"

# Without REQUIRE_SIMD, a missing assembler gives only a warning, and a much slower library.
cmake -S "$name" -B build -DCMAKE_BUILD_TYPE=Release -DREQUIRE_SIMD=ON \
  -DCMAKE_INSTALL_PREFIX=/opt/libjpeg-turbo -DCMAKE_INSTALL_LIBDIR=/opt/libjpeg-turbo/lib \
  -DENABLE_STATIC=OFF -DWITH_TURBOJPEG=OFF -DWITH_TOOLS=OFF -DWITH_TESTS=OFF
cmake --build build --parallel "$(nproc)"
cmake --install build
