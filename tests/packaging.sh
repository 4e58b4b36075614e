#!/usr/bin/env bash
# packaging.sh UV: run `tilewise demo` from a wheel and from git, in clean environments that cannot be written to.
set -euo pipefail
uv=$1
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"
"$uv" build --quiet --wheel --out-dir . "$repository"

# root may write anywhere, unless it gives that right up.
restricted=()
if [ "$(id -u)" = 0 ]; then restricted=(setpriv --bounding-set -dac_override); fi

for version in 3.11 3.13; do
    for source in "file://$(echo "$work"/*.whl)" "git+file://$repository"; do
        echo "== Python $version, $source"
        PYENV_VERSION=$version "python$version" -m venv --without-pip env
        "$uv" pip install --quiet --link-mode copy --python env/bin/python "tilewise[demo] @ $source"
        test -f env/lib/python*/site-packages/tilewise/py.typed
        chmod -R a-w env
        if "${restricted[@]}" touch env/probe 2>/dev/null; then echo "env is still writable"; exit 1; fi
        XDG_CACHE_HOME=$work/cache "${restricted[@]}" env/bin/tilewise demo
        test -s tilewise-demo.png
        chmod -R u+w env
        rm -rf env cache tilewise-demo.png
    done
done
