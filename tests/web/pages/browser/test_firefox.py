"""Publishing and recovery from a lost key, in Firefox."""

import pytest

from tests.support.descriptors import create_card
from tests.support.firefox import launch_firefox
from tests.support.pages import resolve_identity
from tests.support.publishing import URL, get_mailed_code


@pytest.fixture(scope="module")
def firefox(server, tmp_path_factory):
    with launch_firefox(server.url, tmp_path_factory.mktemp("firefox")) as page:
        yield page


def publish_name(firefox, sandbox, subject_type_label, subject, key_file):
    sandbox.site.put(URL, create_card())
    firefox.open_path("publish")
    firefox.click_control(subject_type_label)
    firefox.fill_input("#subject", subject)
    firefox.fill_input("#target", URL)
    firefox.click_control("Read the card")
    firefox.find_element("#card-name", "Orders")
    firefox.click_control("List this agent in the catalogue")
    firefox.click_control("Continue")
    firefox.generate_key(key_file)


def deploy_txt_proof(firefox, sandbox):
    name, record = (
        firefox.find_element(".copyable code", text).text for text in ("_firsthop.", "v=firsthop1")
    )
    sandbox.zone.put(name, "TXT", record)
    firefox.click_control("Check now")
    return record


def open_manage_page(firefox, key_file):
    firefox.open_path("manage")
    firefox.fill_input("#key-file", key_file)


def test_publishing_and_recovering_a_domain(firefox, server, sandbox, tmp_path):
    subject = "orders@fox.example"
    publish_name(firefox, sandbox, "An agent name", subject, tmp_path / "lost.jwk")
    lost_record = deploy_txt_proof(firefox, sandbox)
    firefox.find_element("#done-listing", "Waiting")
    assert resolve_identity(server, subject)["publisher"]["identifier"] in lost_record
    firefox.click_control("Look it up")
    firefox.find_element(".hop", URL)
    firefox.click_control("Manage")
    firefox.find_element("h1", "Manage")
    firefox.client.go_back()
    firefox.find_element("h1", "Where is this agent?")

    firefox.click_control("Manage")
    firefox.click_control("I lost my key")
    firefox.fill_input("#subject", "fox.example")
    firefox.click_control("Continue")
    firefox.generate_key(tmp_path / "new.jwk")
    new_record = deploy_txt_proof(firefox, sandbox)
    firefox.click_control("Take these over")
    firefox.find_element("[data-slot=takenOver]", subject)
    publisher = resolve_identity(server, subject)["publisher"]["identifier"]
    assert publisher in new_record and publisher not in lost_record
    open_manage_page(firefox, tmp_path / "lost.jwk")
    firefox.find_element(".badge", "Taken over")


def test_publishing_and_revoking_an_email(firefox, server, sandbox, tmp_path):
    publish_name(firefox, sandbox, "An email", "<fox@example.net>", tmp_path / "key.jwk")
    firefox.find_element(".proof", "on its way")
    firefox.fill_input("[name=code]", get_mailed_code(sandbox))
    firefox.click_control("Confirm")
    firefox.find_element("#done-subject", "fox@example.net")
    open_manage_page(firefox, tmp_path / "key.jwk")
    firefox.click_control("Revoke")
    firefox.click_control("Yes, revoke it")
    firefox.find_element("#confirmation", "is revoked")
    assert resolve_identity(server, "mailto:fox@example.net") == "revoked"
