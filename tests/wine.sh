#!/usr/bin/env bash
# Runs the Windows Python in the folder $1 under Wine, on this checkout, with the other arguments.
set -euo pipefail
folder=$(realpath "$1")
shift
export WINEPREFIX="$folder/wine" WINEDEBUG=-all PYTHONPATH="Z:$PWD"
# numpy needs the real C runtime, which comes with that Python. A crash must not wait for a debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"
[ -d "$WINEPREFIX" ] || wine winecfg -v win10 </dev/null >/dev/null 2>&1
# Under Wine, Python can use only pipes and terminals as its standard streams.
: | wine "$folder/python.exe" "$@" 2>&1 | cat
