"""Drives Debian's Firefox by Marionette. Playwright needs commands that this release does not have."""

from contextlib import contextmanager

from marionette_driver import By, Wait
from marionette_driver.errors import NoSuchElementException, StaleElementException
from marionette_driver.marionette import Marionette

from tests.support.system import require_program, wait_until

# In addition to Marionette's own preferences, which disable updates, telemetry and remote settings.
_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "app.normandy.enabled": False,
    "browser.download.folderList": 2,  # use browser.download.dir
    "browser.download.alwaysOpenPanel": False,
}


@contextmanager
def launch_firefox(base_url, work_directory):
    """Yield a FirefoxPage for the index at `base_url`. Its profile and downloads are in `work_directory`."""
    download_directory = work_directory / "downloads"
    download_directory.mkdir()
    client = Marionette(
        port=0,
        bin=str(require_program("firefox-esr")),
        app="fxdesktop",
        headless=True,
        workspace=str(work_directory),
        gecko_log=str(work_directory),
        prefs=_PREFERENCES | {"browser.download.dir": str(download_directory)},
    )
    try:
        client.start_session()
        yield FirefoxPage(client, base_url, download_directory)
    finally:
        client.cleanup()


class FirefoxPage:
    """User actions, each of which waits until its element is displayed."""

    def __init__(self, client, base_url, download_directory):
        self.client, self._base_url, self._download_directory = client, base_url, download_directory

    def open_path(self, path):
        self.client.navigate(f"{self._base_url}/{path}")

    def find_element(self, selector, text=""):
        """Return the first displayed element that matches the CSS `selector` and contains `text`."""

        def find_match(client):
            elements = client.find_elements(By.CSS_SELECTOR, selector)
            return next(
                (element for element in elements if text in element.text and element.is_displayed()), None
            )

        wait = Wait(self.client, 60, ignored_exceptions=(NoSuchElementException, StaleElementException))
        return wait.until(find_match, message=f"no {selector} with the text {text!r}")

    def click_control(self, text):
        self.find_element("button, a, label", text).click()

    def fill_input(self, selector, value):
        self.find_element(selector).send_keys(str(value))

    def generate_key(self, key_file):
        """Make a key on the page, and move the downloaded file to `key_file`."""
        download = self._download_directory / "firsthop-key.jwk"
        self.click_control("Make and download a key")
        wait_until(lambda: download.exists() and download.stat().st_size)
        self.click_control("I have saved it")
        return download.move(key_file)
