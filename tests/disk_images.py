"""File systems on loop devices. The tests that use them are skipped without root."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def run_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def create_image(image_path, file_system):
    if os.name != "posix" or os.geteuid() != 0:
        pytest.skip(f"{file_system} WAS NOT TESTED: mounting a disk image needs root")
    if not shutil.which(f"mkfs.{file_system}"):
        pytest.skip(f"{file_system} WAS NOT TESTED: mkfs.{file_system} is not installed")
    if not os.path.exists("/dev/loop-control"):
        pytest.skip(f"{file_system} WAS NOT TESTED: there are no loop devices")
    run_command("truncate", "-s", "320M", image_path)
    run_command(f"mkfs.{file_system}", image_path)


@contextmanager
def mount_image(image_path, mount_program="mount"):
    if not shutil.which(mount_program):
        pytest.skip(f"{mount_program} is not installed")
    mount_point = image_path.with_suffix(".mounted")
    mount_point.mkdir()
    with ExitStack() as cleanup:
        device = run_command("losetup", "--find", "--show", image_path)
        cleanup.callback(run_command, "losetup", "--detach", device)
        run_command(mount_program, device, mount_point)
        cleanup.callback(run_command, "umount", mount_point)
        yield mount_point
