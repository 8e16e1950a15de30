#!/bin/sh
# Installs the Debian or Ubuntu packages that arenad uses. Without root, prints the command that does.
# Usage: system-packages.sh venv|run|test|browser|windows
set -eu

run="pocl-opencl-icd binutils gcc g++ libc6-dev"
case "$1" in
    venv) wanted="python3-venv" ;;
    run) wanted="$run" ;;
    test)
        wanted="$run git oclgrind mesa-opencl-icd qemu-user systemd procps iproute2"
        [ "$(uname -m)" = aarch64 ] || wanted="$wanted gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
        ;;
    browser) wanted="chromium fonts-dejavu-core" ;;
    windows) wanted="wine wine64 wine64-preloader gcc-mingw-w64-x86-64-win32" ;;
    *) echo "usage: $0 venv|run|test|browser|windows" >&2; exit 2 ;;
esac

if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu. Where they are missing, install your system's equivalents of: $wanted"
    exit 0
fi

missing=""
for package in $wanted; do
    dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ]; then
    echo "Some system packages are missing, and what needs them is skipped. To install them:"
    echo "    sudo sh -c 'apt-get update && apt-get install -y$missing'"
    exit 0
fi

echo "Installing$missing"
apt-get update -qq || echo "Could not refresh every package list; trying with the lists at hand."
# shellcheck disable=SC2086 # one word for each package
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >/dev/null
