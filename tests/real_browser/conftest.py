"""Debian's or any other Chromium, driven by Playwright."""

import os
import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="session")
def chromium():
    """It is installed where that can be done without asking, so that no test has to skip."""
    if not any(map(shutil.which, NAMES)) and os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        subprocess.run(["apt-get", "install", "-qqy", "chromium"], check=True)
    found = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    assert found, "install Chromium, or set CHROMIUM to its path"
    return found


@pytest.fixture
async def page(chromium):
    """A script's error, or anything that the content security policy blocks, fails the test."""
    faults = []

    def note(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page(viewport={"width": 1200, "height": 860})
        page.on("pageerror", faults.append)
        page.on("console", note)
        yield page
        await browser.close()
    assert not faults
