"""Stand-in GPUs: device files that processes really hold, and a libnvidia-ml that lists what a test says."""

import shutil
import subprocess
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30


def build_library(folder, driver="580.65"):
    source = Path(__file__).with_name("stand_in_nvml.c")
    flags = ["-shared", "-fPIC", f"-DDRIVER={driver.replace('.', '')}"]
    subprocess.run(["cc", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


class Gpus:
    def __init__(self, box, library):
        self._folder, self._description = box.path / "dev", box.path / "gpus"
        self._cards, self._clients = [], []
        self._folder.mkdir()
        self._description.touch()
        library = shutil.copytree(library, box.path / "lib")  # Other users may not enter pytest's own folders.
        library.chmod(0o755)
        box.env |= {"LD_LIBRARY_PATH": library, "STAND_IN_GPUS": self._description}

    def _write(self):
        """At one stroke, since the library may be reading."""
        draft = self._description.with_suffix(".draft")
        draft.write_text("".join(self._cards + self._clients))
        draft.replace(self._description)

    def device(self, name):
        path = self._folder / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        path.chmod(0o666)
        return str(path)

    def add_card(self, minor=0, state="ok"):
        """Returns the environment that makes a worker hold it."""
        self._cards.append(f"card {minor} {state}\n")
        self._write()
        return {"WORKER_OPENS": f"{self.device('nvidiactl')}:{self.device(f'nvidia{minor}')}"}

    def recover(self):
        self._cards = [card.replace("hang", "ok") for card in self._cards]
        self._write()

    def add_client(self, workers, kind, memory, *, pid=None, card=0, slot=-1, listed_as="compute"):
        lock = workers.folder / f"{kind}.lock"
        self._clients.append(f"client {card} {slot} {listed_as} {pid or workers.pid(kind)} {memory} {lock}\n")
        self._write()

    @property
    def nvml_was_loaded(self):
        return self._description.with_suffix(".loaded").exists()


class AmdCards:
    """The files of the drivers amdkfd and amdgpu, beside the box's device files."""

    def __init__(self, box):
        self._box, self._count = box, 0
        box.write("dev/kfd", "")
        self._node(0, gpu_id=0, properties="cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0\n")

    def _node(self, number, **files):
        for name, content in files.items():
            self._box.write(f"sys/class/kfd/kfd/topology/nodes/{number}/{name}", f"{content}\n")

    def add_card(self, minor=128, *, in_reach=True, **files):
        """Returns the environment that makes a worker hold it. Its minor number is also its ID."""
        self._count += 1
        properties = f"simd_count 1216\ndrm_render_minor {minor}\nunique_id {0xABC000 + minor}"
        self._node(8 + self._count, gpu_id=minor, properties=properties)  # As text, 10 would come before 9.
        self.set(minor, **{"mem_info_vram_total": 192 * GIB, "mem_info_vram_used": 284 * MIB} | files)
        device = self._box.write(f"dev/dri/renderD{minor}", "") if in_reach else ""
        return {"WORKER_OPENS": f"{self._box.path}/dev/kfd:{device}"}

    def set(self, minor, **files):
        for name, content in files.items():
            draft = self._box.write(f"sys/class/drm/renderD{minor}/device/draft", f"{content}\n")
            draft.replace(draft.with_name(name))

    def add_client(self, pid, memory, minor=128):
        self._box.write(f"sys/class/kfd/kfd/proc/{pid}/vram_{minor}", f"{memory}\n")

    def remove_client(self, pid):
        shutil.rmtree(self._box.path / f"sys/class/kfd/kfd/proc/{pid}")
