# The recipe of the emulated host. Sourced by scripts/test-host, which builds the image again when this file changes.
RELEASE=bookworm
PACKAGES=(
  linux-image-amd64 systemd-sysv dbus libpam-systemd udev iproute2 procps python3 python3-venv
  sudo gcc libc6-dev
  nfs-kernel-server
  docker.io apparmor docker-compose podman crun uidmap slirp4netns fuse-overlayfs dbus-user-session busybox-static
  "${SLURM_PACKAGES[@]}"
)
# The tests that need these start them.
NOT_AT_BOOT=(
  nfs-server slurmctld slurmd munge
  docker docker.socket containerd podman podman.socket podman-restart podman-auto-update podman-auto-update.timer
)

# Nothing runs at a time of its own choosing.
MASKED=(apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap fstrim.timer)

# What the guest's Python needs, one requirement to a line: jobtrack's dependencies, pytest, and two container SDKs.
guest_requirements() {
  sed -n '/^dependencies/,/^]/s/^    "\(.*\)",$/\1/p' pyproject.toml
  sed -n 's/^    "\(pytest\(-timeout\)\?>=.*\)",$/\1/p' pyproject.toml
  printf '%s\n' 'docker>=7.1' 'testcontainers>=4.0'
}

# build_image DIR: leaves kernel, initrd and disk.img in DIR.
build_image() {
  local root=$1/root
  umask 022
  unshare --pid --fork --kill-child --mount-proc --uts mmdebstrap --variant=minbase --architectures=amd64 \
    --include="$(IFS=,; echo "${PACKAGES[*]}")" "$RELEASE" "$root"
  configure_guest "$root"
  install_requirements "$root"
  install_compose_plugin "$root"
  cp "$root"/boot/vmlinuz-* "$1/kernel"
  cp "$root"/boot/initrd.img-* "$1/initrd"
  mke2fs -q -t ext4 -d "$root" "$1/disk.img" 6G
  rm -rf --one-file-system "$root"
}

configure_guest() {
  local root=$1
  echo testhost >"$root/etc/hostname"
  echo "127.0.0.1 localhost testhost" >"$root/etc/hosts"
  : >"$root/etc/resolv.conf"
  mkdir "$root/share"
  echo "share /share 9p trans=virtio,version=9p2000.L,msize=512000 0 0" >"$root/etc/fstab"
  cat >"$root/etc/systemd/system/host-tests.service" <<'UNIT'
[Unit]
After=multi-user.target
FailureAction=poweroff-immediate

[Service]
Type=exec
Environment=HOME=/root LANG=C.UTF-8
ExecStart=/bin/bash /share/guest.sh

[Install]
WantedBy=multi-user.target
UNIT
  chroot "$root" systemctl --quiet enable host-tests
  chroot "$root" systemctl --quiet disable "${NOT_AT_BOOT[@]}"
  chroot "$root" systemctl --quiet mask "${MASKED[@]}"
}

# Debian 12 has only docker-compose 1. `docker compose` comes from conda-forge.
install_compose_plugin() {
  local root=$1 prefix=$1/../compose
  micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge 'docker-compose=2'
  install -D "$prefix/bin/docker-compose" "$root/usr/local/lib/docker/cli-plugins/docker-compose"
  rm -r "$prefix"
}

# The wheels are fetched outside, so that the guest needs no network and none of this machine's settings.
install_requirements() {
  local root=$1 version
  version=$(chroot "$root" /usr/bin/python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  mkdir "$root/wheels"
  guest_requirements | xargs "$VENV/bin/pip" download --quiet --only-binary=:all: --python-version="$version" \
    --dest="$root/wheels"
  chroot "$root" env -i PATH=/usr/bin bash -ec '
    python3 -m venv /opt/venv
    /opt/venv/bin/pip install --quiet --no-index /wheels/*.whl
    rm -r /wheels'
}
