# Sourced by the scripts beside it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-$PWD/.venv}
PATH=$PATH:/usr/sbin:/sbin
NOBODY=(setpriv --reuid=65534 --regid=65534 --clear-groups)
SLURM_PACKAGES=(slurmctld slurmd slurm-client munge)
CONTAINER_PACKAGES=(podman crun docker-compose busybox-static openssl)
SSH_PACKAGES=(openssh-server openssh-client zsh tcsh rsync pdsh)
unset PYTHONDONTWRITEBYTECODE

is_root() { [ "$(id -u)" = 0 ]; }
have() { for name; do command -v "$name" >/dev/null || return 1; done; }

# Installs Debian packages, and keeps their system services from starting now or at boot.
install_packages() {
  local policy=/usr/sbin/policy-rc.d own_policy='' had_slurm='' had_munge='' had_podman='' had_sshd='' code=0
  have slurmd && had_slurm=yes
  have munged && had_munge=yes
  have podman && had_podman=yes
  have sshd && had_sshd=yes
  if [ ! -e $policy ]; then
    printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy && own_policy=yes
  fi
  apt-get update -qq || true
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null || code=$?
  [ -z "$own_policy" ] || rm $policy
  [ -n "$had_slurm" ] || systemctl disable --quiet slurmctld slurmd 2>/dev/null || true
  [ -n "$had_munge" ] || systemctl disable --quiet munge 2>/dev/null || true
  [ -n "$had_podman" ] || systemctl disable --quiet podman{,.socket,-restart,-auto-update{,.timer}} 2>/dev/null || true
  [ -n "$had_sshd" ] || systemctl disable --quiet ssh.{service,socket} 2>/dev/null || true
  return $code
}

# Root's tests also run as other users, who must be able to start this Python.
choose_python() {
  local check='import sys, ensurepip; sys.exit(sys.version_info < (3, 10))' candidate path
  [ -z "${PYTHON:-}" ] || { echo "$PYTHON"; return; }
  for candidate in python3 /usr/bin/python3; do
    path=$("$candidate" -c 'import os, sys; print(os.path.realpath(sys.executable))' 2>/dev/null) || continue
    if is_root; then "${NOBODY[@]}" env "$path" -c "$check" 2>/dev/null || continue; else "$path" -c "$check" || continue; fi
    echo "$path"
    return
  done
  echo python3
}

# make_venv REQUIREMENT...: installs again only when the requirements or pyproject.toml have changed.
make_venv() {
  local stamp
  stamp=$VENV/installed-$({ echo "$PWD $*"; cat pyproject.toml; } | cksum | cut -d' ' -f1)
  [ ! -e "$stamp" ] || return 0
  umask 022
  [ -x "$VENV/bin/pip" ] || "$(choose_python)" -m venv "$VENV"
  "$VENV/bin/pip" install --quiet "$@"
  touch "$stamp"
}

# Each release in tests/old_releases/releases.txt gets a folder of its own, which the tests put on PYTHONPATH.
install_old_releases() {
  local release folder
  umask 022
  for release in $(grep -v '^#' tests/old_releases/releases.txt); do
    folder=$VENV/old-releases/$release
    [ ! -e "$folder/installed" ] || continue
    "$VENV/bin/pip" install --quiet --no-warn-conflicts --upgrade --target "$folder" "$release"
    touch "$folder/installed"
  done
}

# Debian 12 has no package of it, so it comes from conda-forge, into the virtual environment's folder.
install_apptainer() {
  if have apptainer || [ -x "$VENV/apptainer/bin/apptainer" ]; then
    return
  elif have micromamba; then
    umask 022
    micromamba create --quiet --yes --prefix "$VENV/apptainer" --override-channels --channel conda-forge apptainer
  else
    echo "Apptainer is missing, and so is micromamba, which would install it. Its tests will fail." >&2
    echo "Put apptainer or micromamba on PATH, or leave those tests out with -k 'not apptainer'." >&2
  fi
}

# Debian 12 has no `docker compose`, and its docker comes only with the daemon. From version 29, docker refuses podman 4.
install_docker_clients() {
  if [ -x "$VENV/docker/bin/docker" ]; then
    return
  elif have micromamba; then
    umask 022
    micromamba create --quiet --yes --prefix "$VENV/docker" --override-channels --channel conda-forge \
      'docker-cli<29' 'docker-compose=2' >/dev/null
  else
    echo "micromamba is missing, which would install docker and Compose 2. The tests take them from PATH instead."
  fi
}

# Debian 12 has promtool only together with a Prometheus service. So that package is unpacked, and not installed.
install_promtool() {
  local folder=$VENV/prometheus
  if have promtool || [ -x "$folder/usr/bin/promtool" ]; then
    return
  fi
  umask 022
  mkdir -p "$folder"
  if have apt-get && (cd "$folder" && { download prometheus || { apt-get update -qq && download prometheus; }; }); then
    dpkg-deb --extract "$folder"/prometheus_*.deb "$folder"
    rm "$folder"/prometheus_*.deb
  else
    echo "promtool is missing, so the tests of the metrics and the alert rules are skipped."
  fi
}

download() { apt-get download -qq -o APT::Sandbox::User=root "$1"; }

# confined COMMAND...: in PID, mount, IPC and UTS namespaces of its own where the kernel allows, so that no bug reaches
# the machine. bash stays as PID 1 and collects the orphans.
confined() {
  local enter=(unshare --pid --fork --kill-child --mount-proc --uts --ipc) drop=()
  if ! is_root; then
    enter+=(--user --map-current-user --keep-caps)
    drop=(setpriv --inh-caps=-all --ambient-caps=-all)
  fi
  if "${enter[@]}" true 2>/dev/null; then
    "${enter[@]}" bash -c '
      "$0" -c "import socket; socket.sethostname(\"localhost\")"
      mount -t tmpfs -o mode=1777 none /dev/shm 2>/dev/null
      "$@"; exit $?' "$VENV/bin/python" "${drop[@]}" "$@"
  else
    echo "note: no private PID namespace can be made here, so this runs without one" >&2
    "$@"
  fi
}
