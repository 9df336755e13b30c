import shutil
import subprocess
import sys

import pytest

from fl_robust import InputError
from simulations.deploy import proxy
from simulations.deploy.federation import ServerFolder, SiteFolder, create
from simulations.deploy.processes import find_program
from simulations.deploy.server import Endpoint

ADDRESS = "fl.example.org:9443"


def private_keys(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file: text for file in files if "PRIVATE KEY" in (text := file.read_text())}


def test_each_folder_holds_one_private_key_for_its_owner_alone(tmp_path):
    sites = create(tmp_path, ADDRESS, ["site 10", "site 2", "Hôpital"])
    keys = private_keys(tmp_path)
    server = ServerFolder.at(tmp_path)
    assert set(keys) == {server.certificate, *(site.key for site in sites)}
    assert len(set(keys.values())) == 4
    assert all(text.count("BEGIN") - text.count("BEGIN CERT") == 1 for text in keys.values())
    assert {file.stat().st_mode & 0o777 for file in keys} == {0o600}
    assert {f.name for f in sites[0].path.iterdir()} == {"ca.crt", "federation.toml", "site.key"}
    assert list(server.site_keys()) == ["Hôpital", "site 2", "site 10"]


def test_a_site_is_added_later_and_no_key_is_replaced(tmp_path):
    create(tmp_path, ADDRESS, ["a"])
    shutil.move(tmp_path / "sites" / "a", tmp_path / "moved")
    before = private_keys(tmp_path)
    for address, name in [(ADDRESS, "A"), ("other.example.org:1", "b")]:
        with pytest.raises(InputError):
            create(tmp_path, address, [name])
    (added,) = create(tmp_path, ADDRESS, ["b"])
    assert private_keys(tmp_path) == before | {added.key: added.key.read_text()}
    assert added.authority.read_bytes() == (tmp_path / "moved" / "ca.crt").read_bytes()


@pytest.mark.parametrize(
    ("address", "sites"),
    [
        *((a, ["a"]) for a in ("host", "https://host:1", "0.0.0.0:9443", "host:99999")),
        *((ADDRESS, s) for s in (["../a"], ["a", "a"], [""], ["a."])),
    ],
)
def test_bad_input_writes_nothing(tmp_path, address, sites):
    with pytest.raises(InputError):
        create(tmp_path, address, sites)
    assert not list(tmp_path.iterdir())


def test_a_key_that_copying_exposed_is_made_private_again(tmp_path):
    (site,) = create(tmp_path, ADDRESS, ["a"])
    site.key.chmod(0o644)
    assert SiteFolder.at(site.path).key.stat().st_mode & 0o777 == 0o600


def test_mistakes_are_named(tmp_path):
    (site,) = create(tmp_path, ADDRESS, ["a"])
    with pytest.raises(InputError, match="not a server's folder"):
        ServerFolder.at(site.path)
    with pytest.raises(InputError, match="not a site's folder"):
        SiteFolder.at(tmp_path / "server")
    with pytest.raises(InputError, match="No server runs here"):
        Endpoint.of_server(ServerFolder.at(tmp_path))
    with site.only_one("node"), pytest.raises(InputError, match="already"), site.only_one("node"):
        pass
    with pytest.raises(InputError, match=r"not on PATH\. Install it"):
        find_program("no-such-proxy", "Install it.")


@pytest.mark.parametrize(
    ("address", "listen", "expected"),
    [
        (ADDRESS, None, ("0.0.0.0", 9443)),
        ("127.0.0.1:9", None, ("127.0.0.1", 9)),
        ("localhost:9", None, ("127.0.0.1", 9)),
        (ADDRESS, "[::1]:80", ("::1", 80)),
    ],
)
def test_a_federation_on_loopback_listens_nowhere_else(address, listen, expected):
    assert proxy.listen_address(address, listen) == expected


def test_the_command_is_light_to_import():
    code = "import sys, simulations.cli.deploy; assert not {'torch', 'flwr'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
