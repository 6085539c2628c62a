# Sourced by the other tools. `environment FOLDER REQUIREMENTS` makes a virtual environment with this checkout and
# the requirements in it, unless an up-to-date one is there, and activates it. Set PYTHON to choose the interpreter.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

find_python() {
  for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "GuideLoom needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
  return 1
}

environment() {
  local folder=$1 requirements=$2 stamp interpreter
  stamp="$PWD $(cat pyproject.toml setup.py guideloom/_core/kernels/c/* tools/requirements/*.txt | cksum)"
  if [ "$(cat "$folder/$requirements.stamp" 2>/dev/null)" != "$stamp" ]; then
    echo "Installing into $folder. The first time takes a few minutes." >&2
    interpreter=$(find_python)
    [ -x "$folder/bin/pip" ] || "$interpreter" -m venv "$folder"
    "$folder/bin/python" -m pip install --quiet 'pip>=25'
    "$folder/bin/python" -m pip install --quiet -r "tools/requirements/$requirements.txt" -c tools/requirements/versions.txt
    echo "$stamp" >"$folder/$requirements.stamp"
  fi
  export VIRTUAL_ENV="$PWD/$folder" PATH="$PWD/$folder/bin:$PATH"
}

# transformers needs tokenizers 0.x, so 1.x goes beside it, for the programs that put this folder on their path.
tokenizers_beside() {
  local folder=$VIRTUAL_ENV/tokenizers-1
  [ -d "$folder/tokenizers" ] || pip install --quiet --no-deps --target "$folder" 'tokenizers>=1,<2'
}

needs() {
  if ! command -v "$1" >/dev/null; then
    echo "This needs $1, to install a server or another Python. Without it, run tools/test." >&2
    return 1
  fi
}

# `from_conda FOLDER PACKAGE...` installs programs from conda-forge, unless they are there.
from_conda() {
  [ -d "$1/bin" ] && return
  needs micromamba
  micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}
