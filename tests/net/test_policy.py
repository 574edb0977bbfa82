"""The address ranges and NetworkPolicy parsing, as pure functions. No test here opens a socket."""

from ipaddress import IPv6Address, ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.errors import MalformedRequest
from firsthop.core.urls import parse_origin
from firsthop.net.policy import ConnectRoute, NetworkPolicy, get_blocked_range_name

BLOCKED_ADDRESSES = {
    "unspecified": "0.0.0.0 0.255.255.255 ::",
    "private": "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.1 fc00:: fdff::1 64:ff9b::a00:1",
    "loopback": "127.0.0.1 127.255.255.254 ::1 ::ffff:127.0.0.1 ::ffff:7f00:1",
    "link-local": "169.254.0.1 fe80::1 febf::1 ::ffff:169.254.0.1",
    "carrier-grade NAT": "100.64.0.0 100.127.255.255",
    "multicast": "224.0.0.1 239.255.255.255 ff02::1",
    "IPv4-compatible": "::127.0.0.1 ::11.0.0.1",
    "6to4": "2002:7f00:1::1",
    "documentation": "192.0.2.1 198.51.100.1 203.0.113.1 2001:db8::1 3fff::1",
    "reserved": "255.255.255.255 192.0.0.1 2001::1 64:ff9b:1::a00:1 fec0::1 ::ffff:0:7f00:1 100::1",
}
PUBLIC_ADDRESSES = (
    "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 2600::1 64:ff9b::b00:1"
)


@pytest.mark.parametrize(
    ("range_name", "text"),
    [(name, text) for name, texts in BLOCKED_ADDRESSES.items() for text in texts.split()],
)
def test_non_public_address_is_blocked(range_name, text):
    assert get_blocked_range_name(ip_address(text)) == range_name


@pytest.mark.parametrize("text", PUBLIC_ADDRESSES.split())
def test_address_adjacent_to_blocked_range_is_allowed(text):
    assert get_blocked_range_name(ip_address(text)) is None


@given(st.ip_addresses(v=4), st.sampled_from(["::ffff:", "64:ff9b::"]))
def test_embedded_ipv4_address_is_checked_as_ipv4(address, prefix):
    assert get_blocked_range_name(IPv6Address(f"{prefix}{address}")) == get_blocked_range_name(address)


def test_allowed_network_exempts_only_its_range():
    allowed = [ip_network("10.1.0.0/16")]
    range_names = [
        get_blocked_range_name(ip_address(text), allowed)
        for text in ("10.1.2.3", "::ffff:10.1.2.3", "10.2.0.0", "::1")
    ]
    assert range_names == [None, None, "private", "loopback"]


@pytest.mark.parametrize("host", ["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0x7f.1", "①②⑦.0.0.1"])
def test_non_canonical_ipv4_address_is_rejected(host):
    with pytest.raises(MalformedRequest):
        parse_origin(f"https://{host}/")


def test_routes_and_name_servers_are_normalized():
    policy = NetworkPolicy(connect_to=("A.Example.:443:[::1]:8443", "::localhost:", "[0::1]:1::2"))
    assert policy.parse_routes() == [
        ConnectRoute("a.example", 443, "::1", 8443),
        ConnectRoute("", 0, "localhost", 0),
        ConnectRoute("::1", 1, "", 2),
    ]
    dns_values = ["127.0.0.1", "localhost:5353", "[::1]:54", "::1"]
    expected_servers = [("127.0.0.1", 53), ("127.0.0.1", 5353), ("::1", 54), ("::1", 53)]
    assert [NetworkPolicy(dns=text).parse_name_server() for text in dns_values] == expected_servers


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"allow_networks": ("10.0.0.0/33",)}, "such as 10.0.0.0/8"),
        ({"allow_networks": ("intranet",)}, "intranet"),
        ({"dns": "ns.example:53"}, "--dns takes an IP address"),
        ({"dns": "127.0.0.1:99999"}, "--dns takes"),
        ({"connect_to": ("a.example:127.0.0.1",)}, "--connect-to takes"),
        ({"connect_to": ("a.example:443:127.0.0.1:0",)}, "--connect-to takes"),
    ],
)
def test_invalid_option_is_rejected_on_construction(fields, expected_message):
    with pytest.raises(MalformedRequest, match=expected_message):
        NetworkPolicy(**fields)
