"""Build hook that takes the client's files from the repository's single source tree."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ClientSourceHook(BuildHookInterface):
    """Adds src/firsthop, without the configured `server-paths`, to a wheel or an sdist."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Map each source file to its archive path in `build_data["force_include"]`."""
        project_directory = Path(self.root)
        is_unpacked_sdist = (project_directory / "PKG-INFO").exists()
        source_root = project_directory if is_unpacked_sdist else project_directory.parents[1]
        package_directory = source_root / "src" / "firsthop"
        is_sdist_build = self.target_name == "sdist"
        archive_directory = "src/firsthop" if is_sdist_build else "firsthop"

        for source_file in [*package_directory.rglob("*.py"), package_directory / "py.typed"]:
            relative_path = source_file.relative_to(package_directory)
            if not any(map(relative_path.is_relative_to, self.config["server-paths"])):
                archive_path = f"{archive_directory}/{relative_path.as_posix()}"
                build_data["force_include"][str(source_file)] = archive_path
