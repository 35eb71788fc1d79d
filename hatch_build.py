"""Ask for Numba only where it has wheels. Elsewhere Thalweg runs on NumPy.

No marker tells musl from glibc. So a wheel that is built on musl leaves Numba out, and is tagged
for musl alone; installers there prefer it to the general one.
"""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.tags import platform_tags


def oldest_musl_tag():
    """None on any other system."""
    return min((tag for tag in platform_tags() if tag.startswith("musllinux_1_1")), default=None)


class Dependencies(MetadataHookInterface):
    def update(self, metadata):
        systems = " or ".join(
            f"(sys_platform == '{system}' and platform_machine == '{machine}')"
            for system, machine in self.config["compiler-systems"]
        )
        marker = f"{self.config['compiler-pythons']} and ({systems})"
        compiler = [] if oldest_musl_tag() else self.config["compiler"]
        metadata["dependencies"] = self.config["always"] + [f"{c}; {marker}" for c in compiler]


class Tag(BuildHookInterface):
    def initialize(self, version, build_data):
        if tag := oldest_musl_tag():
            build_data["tag"] = f"py3-none-{tag}"
