"""Machines that the test machine is not, as folders for ONEBIT_SYSROOT."""

GIB = 1 << 30
CHIPS = {
    "halo": (0x1586, 110501),
    "point": (0x150E, 110500),
    "r9700": (0x7551, 120001),
    "9070xt": (0x7550, 120001),
    "7900xtx": (0x744C, 110000),
    "raphael": (0x164E, 100306),
}


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".new")
    draft.write_text(f"{text}\n")
    draft.replace(path)


def set_memory(root, total, available=None):
    kib = [int(each * GIB) // 1024 for each in (total, total - 2 if available is None else available)]
    put(root / "proc/meminfo", f"MemTotal:       {kib[0]} kB\nMemFree:  1024 kB\nMemAvailable:   {kib[1]} kB")


def set_gtt_used(root, gib):
    put(root / "sys/class/drm/card0/device/mem_info_gtt_used", int(gib * GIB))


def machine(root, ram, *gpus, pages_limit=None, new_kernel=True):
    """Each GPU is (chip, GiB of VRAM, GiB of GTT). Devices are links into the PCI tree, as in sysfs."""
    set_memory(root, ram)
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    put(nodes / "0/properties", "cpu_cores_count 32\ngfx_target_version 0\ndrm_render_minor 0")
    for at, (chip, vram, gtt) in enumerate(gpus):
        device, (model, target) = root / f"sys/devices/pci0000:00/0000:c{at + 1}:00.0", CHIPS[chip]
        files = {"vendor": "0x1002", "device": f"{model:#06x}", "gpu_busy_percent": 0}
        sizes = {"vram_total": vram, "vram_used": 0.1, "gtt_total": gtt, "gtt_used": 0.01}
        for name, value in (
            files | {f"mem_info_{name}": int(size * GIB) for name, size in sizes.items()}
        ).items():
            put(device / name, value)
        for name in (f"card{at}", f"renderD{128 + at}", f"card{at}-DP-1"):
            (root / "sys/class/drm" / name).mkdir(parents=True)
            (root / "sys/class/drm" / name / "device").symlink_to(device)
        fixed = "\ncwsr_size 19185664\nctl_stack_size 16384" if new_kernel else ""
        put(
            nodes / f"{at + 1}/properties",
            f"gfx_target_version {target}\ndrm_render_minor {128 + at}\nunique_id 77{fixed}",
        )
        put(root / f"dev/dri/renderD{128 + at}", "")
        put(root / "dev/kfd", "")
    if pages_limit:
        put(root / "sys/module/ttm/parameters/pages_limit", pages_limit)
    return root


def strix_halo(root, **options):
    return machine(root, 125, ("halo", 0.5, 120), **options)


def strix_halo_carved(root):
    return machine(root, 31, ("halo", 96, 15.5))


def strix_point(root):
    return machine(root, 62, ("point", 2, 31))


def r9700_beside_igpu(root):
    return machine(root, 62, ("raphael", 0.5, 31), ("r9700", 31.9, 31))


def two_radeons(root):
    return machine(root, 62, ("9070xt", 15.9, 31), ("9070xt", 15.9, 31))


def no_gpu(root):
    return machine(root, 32)


def therock(root):
    path = root / "opt/rocm-therock/lib/python3.12/site-packages/_rocm_sdk_core/lib/libhsa-runtime64.so.1"
    put(path, "")
    return path
