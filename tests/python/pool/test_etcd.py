"""Tests etcd as clusters run it: TLS, client certificates, login, learners and elections."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time

import pytest
import torch
from etcd_members import FOLDER, PASSWORD, Member, Switch, start_cluster
from launching import eventually, free_ports
from tensors import assert_same

import towline

TENSORS = {"w": torch.arange(1000.0)}


def openssl(*arguments, folder):
    subprocess.run(["openssl", *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Makes a folder with NAME.crt and NAME.key for two CAs, three servers and three clients."""
    if not shutil.which("openssl") and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("the openssl command is not installed")
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, subject, ca=None, names=None):
        words = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", subject]
        if ca:
            words += ["-CA", f"{ca}.crt", "-CAkey", f"{ca}.key"]
            words += ["-addext", "basicConstraints=CA:FALSE"]
        if names:
            words += ["-addext", f"subjectAltName={names}"]
        curve = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"
        openssl("req", "-x509", "-nodes", *curve, *words, folder=folder)

    issue("ca", "/CN=ca")
    issue("other-ca", "/CN=other-ca")
    # A client with no login must not pass for the user that a member's certificate names.
    issue("by-ip", "/CN=root", "ca", "IP:127.0.0.1")
    issue("by-name", "/O=etcd", "ca", "DNS:localhost")
    issue("client", "/O=towline", "ca")
    issue("named", "/CN=writer", "ca")
    issue("stranger", "/O=towline", "other-ca")
    request = "-x509toreq", "-key", "by-ip.key", "-copy_extensions", "copy"
    openssl("x509", "-in", "by-ip.crt", *request, "-out", "expired.csr", folder=folder)
    sign = "-req", "-CA", "ca.crt", "-CAkey", "ca.key", "-copy_extensions", "copy", "-days", "0"
    openssl("x509", "-in", "expired.csr", *sign, "-out", "expired.crt", folder=folder)
    shutil.copy(folder / "by-ip.key", folder / "expired.key")
    encrypt = "-aes128", "-passout", "pass:phrase"
    openssl("pkey", "-in", "client.key", "-out", "encrypted.key", *encrypt, folder=folder)
    (folder / "both.pem").write_text(
        (folder / "client.crt").read_text() + (folder / "client.key").read_text()
    )
    (folder / "password").write_text(PASSWORD + "\n")
    (folder / "wrong").write_text("hunter2")
    (folder / "empty").touch()
    return folder


@pytest.fixture(autouse=True)
def in_pki(pki, monkeypatch):
    """Changes to the certificates' folder, so that addresses and flags can use short names."""
    monkeypatch.chdir(pki)


@pytest.fixture
def new_member(tmp_path):
    if not shutil.which("etcd") and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("etcd is not installed")
    members = []

    def make(serves=None, **flags):
        members.append(Member(tmp_path, serves, **flags))
        return members[-1]

    yield make
    for member in members:
        member.kill()


WANTS_CERTIFICATES = {"client_cert_auth": "true", "trusted_ca_file": "ca.crt"}
CERTIFICATE = "cert=client.crt&key=client.key"
WRITER = "user=writer&password_file=password"
READER = "user=reader&password_file=password"


@pytest.fixture
def refusal(command):
    """Gives a function that returns what `towline ls` says as it fails."""

    def run(address, *arguments, **environment):
        done = command("ls", "--pool", address, *arguments, **environment)
        assert done.returncode in (1, 2), done
        return done.stderr

    return run


@pytest.fixture
def names(command):
    def run(address, **environment):
        done = command("ls", "--json", "--pool", address, **environment)
        assert done.returncode == 0, done.stderr
        return [each["name"] for each in json.loads(done.stdout)]

    return run


def test_a_pool_with_tls_certificates_and_login(new_member, start_node, command, tmp_path):
    etcd = new_member("by-ip", **WANTS_CERTIFICATES).start()
    etcd.turn_login_on()
    address = etcd.address(f"{CERTIFICATE}&{WRITER}")
    start_node("--join", address)
    towline.save(TENSORS, tmp_path / "in")
    assert command("push", "m", tmp_path / "in", "--pool", address).returncode == 0
    environment = {"TOWLINE_POOL": etcd.address(f"cert=both.pem&{READER}")}
    assert command("pull", "m", "-o", tmp_path / "out", **environment).returncode == 0
    assert_same(towline.load(tmp_path / "out"), TENSORS)
    assert "'reader' may not write" in command("rm", "m", **environment).stderr
    assert command("rm", "m", "--pool", address).returncode == 0


def test_the_servers_certificate_is_checked(new_member, names, refusal):
    by_ip, by_name = new_member("by-ip").start(), new_member("by-name").start()
    assert names(by_ip.address()) == []
    assert names(f"etcd+https://localhost:{by_name.port}?cacert=ca.crt") == []
    assert "is not for '127.0.0.1'" in refusal(by_name.address())
    assert "is not for 'localhost'" in refusal(f"etcd+https://localhost:{by_ip.port}?cacert=ca.crt")
    bare = f"etcd+https://{by_ip.host}"
    assert "is not trusted by the system's CAs" in refusal(bare)
    assert names(bare, SSL_CERT_FILE="ca.crt") == []
    # A CA that is given replaces the system's.
    said = refusal(f"{bare}?cacert=other-ca.crt", SSL_CERT_FILE="ca.crt")
    assert "is not trusted by" in said
    assert "other-ca.crt" in said
    # One member's bad certificate does not take the others with it.
    assert names(f"etcd+https://{by_name.host},{by_ip.host}?cacert=ca.crt") == []


def test_an_expired_certificate_is_named(new_member, refusal):
    etcd = new_member("expired")
    etcd.launch()
    eventually(lambda: "certificate has expired" in refusal(etcd.address()))


def test_the_wrong_scheme_is_named(new_member, refusal):
    plain, secure = new_member().start(), new_member("by-ip").start()
    assert "write etcd+https://" in refusal(f"etcd://{secure.host}")
    assert "write etcd://" in refusal(f"etcd+https://{plain.host}?cacert=ca.crt")


def test_client_certificates(new_member, names, refusal):
    etcd = new_member("by-ip", **WANTS_CERTIFICATES).start()
    named = "cert=named.crt&key=named.key"
    assert names(etcd.address(named)) == []
    assert "it wants a client certificate" in refusal(etcd.address())
    stranger = etcd.address("cert=stranger.crt&key=stranger.key")
    assert "it refused the client certificate" in refusal(stranger)
    etcd.turn_login_on()
    assert "no CN in its subject" in refusal(etcd.address(named))
    assert "no CN in its subject" in refusal(etcd.address(f"{named}&{WRITER}"))
    assert "wants a login" in refusal(etcd.address(CERTIFICATE))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("cacert=absent", "`cacert`: cannot open"),
        ("cacert=.", "is not a regular file"),
        ("cacert=password", "holds no usable certificate in PEM"),
        ("cert=empty&key=client.key", "holds no usable certificate in PEM"),
        ("cert=client.crt", "holds no private key in PEM"),
        ("cert=client.crt&key=absent", "`key`: cannot open"),
        ("cert=client.crt&key=encrypted.key", "is encrypted"),
        ("cert=client.crt&key=named.key", "is not the key of the certificate"),
        ("key=client.key", "give `cert` too"),
        ("user=writer", "give `password_file` too"),
        ("password_file=password", "give `user` too"),
        ("user=writer&password_file=absent", "`password_file`: cannot open"),
        ("user=writer&password_file=empty", "is empty"),
        ("ca=ca.crt", "has no setting 'ca'"),
        ("cacert", "is not NAME=VALUE"),
        ("user=a&user=b", "gives `user` twice"),
    ],
)
def test_a_bad_setting_is_named(refusal, settings, words):
    [port] = free_ports(1)
    assert words in refusal(f"etcd+https://127.0.0.1:{port}?{settings}")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("etcd+https://127.0.0.1:1/f?user=me&password=hunter2", "takes no password"),
        ("etcd+https://127.0.0.1:1/f?user=me:hunter2", "takes no password"),
        ("etcd+https://127.0.0.1:1/f?passwd=hunter2", "has no setting"),
        ("etcd+https://me:hunter2@127.0.0.1:1", "takes no USER:PASSWORD@"),
        ("etcd://me:hunter2/x@127.0.0.1:1", "takes no USER:PASSWORD@"),
        ("me:hunter2@127.0.0.1:1", "takes no USER:PASSWORD@"),
        ("https://127.0.0.1:1?password=hunter2", "not a pool's address"),
        ("etcd://127.0.0.1:1?password=hunter2", "takes no password"),
        ("etcd://127.0.0.1:1?key=hunter2", "is for TLS"),
    ],
)
def test_a_wrong_address_is_refused_without_its_password(refusal, address, words):
    said = refusal(address)
    assert words in said
    assert "hunter2" not in said


def test_a_pool_stays_the_same_when_its_etcd_gets_tls(new_member, start_node):
    etcd = new_member().start()
    plain = f"etcd://{etcd.host}/a%20@b/"
    start_node("--join", plain)
    with towline.Pool(plain) as pool:
        assert pool.publish("m", TENSORS) == 1
    assert etcd.keys("/towline/a%20@b:/versions/")
    etcd.serves, url = "by-ip", f"https://{etcd.host}"
    files = {"cert_file": "by-ip.crt", "key_file": "by-ip.key"}
    etcd.restart(listen_client_urls=url, advertise_client_urls=url, **files)
    with towline.Pool(f"etcd+https://{etcd.host}/a%20@b?cacert=ca.crt&cert=&user=") as pool:
        assert [(info.name, info.version) for info in pool.list()] == [("m", 1)]


def test_a_refused_login_is_named(new_member, names, refusal):
    etcd = new_member().start()
    etcd.turn_login_on()
    assert "wants a login" in refusal(etcd.address())
    assert names(etcd.address(WRITER)) == []
    said = refusal(etcd.address("user=writer&password_file=wrong"))
    assert "refused the login of 'writer'" in said
    assert "hunter2" not in said
    said = refusal(etcd.address("user=outsider&password_file=password"))
    assert "'outsider' may not read" in said
    assert FOLDER in said


def test_a_reader_reads_and_changes_nothing(new_member, start_node):
    etcd = new_member().start()
    etcd.turn_login_on()
    start_node("--join", etcd.address(WRITER))
    with (
        towline.Pool(etcd.address(WRITER)) as writer,
        towline.Pool(etcd.address(READER), listen="127.0.0.1:0") as reader,
    ):
        writer.publish("m", TENSORS)
        assert_same(reader.pull("m", fan_out=True), TENSORS)
        assert etcd.keys(FOLDER + "readers/")
        with pytest.raises(towline.AccessError, match="'reader' may not write"):
            reader.publish("m", TENSORS)
        with pytest.raises(towline.AccessError, match="'reader' may not write"):
            reader.remove("m")
        with pytest.raises(towline.TimeoutError):
            reader.wait("m", after=1, timeout=0.2)
        assert [info.version for info in reader.list()] == [1]


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor() as executor:
        yield executor


JWT = "jwt,pub-key=client.crt,priv-key=client.key,sign-method=ES256"


@pytest.mark.parametrize("tokens", ["simple", JWT], ids=["simple", "jwt"])
def test_logins_are_renewed_unseen(new_member, start_node, threads, tmp_path, tokens):
    etcd = new_member("by-ip", auth_token=tokens).start()
    password = tmp_path / "password"
    password.write_text(PASSWORD)
    address = etcd.address(f"user=writer&password_file={password}")
    start_node("--join", address)
    with towline.Pool(address) as pool:
        assert pool.publish("m", TENSORS) == 1
        etcd.turn_login_on()
        assert pool.publish("m", TENSORS) == 2
        etcd.restart()
        assert pool.publish("m", TENSORS) == 3
        etcd.log_in()
        password.write_text("another")
        etcd.call("auth/user/changepw", name="writer", password="another")
        waiting = threads.submit(lambda: pool.wait("m", after=3, timeout=60).version)
        assert pool.publish("m", TENSORS) == waiting.result() == 4
        etcd.log_in()
        etcd.call("auth/disable")
        assert pool.publish("m", TENSORS) == 5


@pytest.mark.parametrize("tokens", ["simple", f"{JWT},ttl=2s"], ids=["simple", "jwt"])
def test_a_token_is_kept_until_it_expires(new_member, tokens):
    etcd = new_member(auth_token=tokens, auth_token_ttl=2).start()
    etcd.turn_login_on()
    with towline.Pool(etcd.address(WRITER)) as pool:
        before = etcd.logins()
        for _ in range(20):
            pool.list()
        assert etcd.logins() < before + 10

        def is_logged_in_anew():
            time.sleep(3)  # Each use would prolong the token.
            assert pool.list() == []
            return etcd.logins() > before

        before = etcd.logins()
        eventually(is_logged_in_anew)


def test_a_token_from_before_etcd_was_rebuilt_is_given_up(new_member, tmp_path):
    etcd = new_member().start()
    etcd.turn_login_on()
    for _ in range(30):
        etcd.log_in()
    with towline.Pool(etcd.address(WRITER), connect_timeout=2) as pool:
        etcd.restart(data_dir=tmp_path / "anew")
        etcd.token = None
        etcd.turn_login_on()
        eventually(lambda: pool.list() == [])


def connections_to(member):
    """Returns the local addresses of the open connections to the member's port."""
    with open("/proc/net/tcp") as table:
        rows = [line.split() for line in table]
    return {row[1] for row in rows if row[2].endswith(f":{member.port:04X}") and row[3] == "01"}


def test_a_connection_is_kept_and_a_fork_leaves_it_alone(new_member):
    etcd = new_member("by-ip").start()
    etcd.keys(FOLDER)  # The gateway's own connection to its member is now there.
    others = connections_to(etcd)
    with towline.Pool(etcd.address()) as pool:
        kept = connections_to(etcd) - others
        assert len(kept) == 1
        if (child := os.fork()) == 0:
            try:
                pool.close()
                os._exit(len(towline.Pool(etcd.address()).list()))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        for _ in range(5):
            assert pool.list() == []
        assert connections_to(etcd) - others == kept


def test_rotated_files_are_picked_up(new_member, tmp_path, monkeypatch):
    def install(**sources):
        for name, source in sources.items():
            shutil.copy(source, tmp_path / name)

    etcd = new_member("by-ip", **WANTS_CERTIFICATES).start()
    install(ca="ca.crt", crt="named.crt", key="named.key", password="password")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(tmp_path)
        pool = towline.Pool(f"etcd+https://{etcd.host}/tests?cacert=ca&cert=crt&key=key&{WRITER}")
    with pool:
        etcd.turn_login_on()
        with pytest.raises(towline.AccessError, match="no CN"):
            pool.list()
        install(crt="client.crt")
        with pytest.raises(towline.ConnectionError, match="is not the key of the certificate"):
            pool.list()
        install(key="client.key")
        assert pool.list() == []
        install(ca="other-ca.crt")
        etcd.restart()
        with pytest.raises(towline.ConnectionError, match="is not trusted"):
            pool.list()


def test_a_silent_handshake_heeds_the_limit_and_ctrl_c(refusal, start_command):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"etcd+https://127.0.0.1:{silent.getsockname()[1]}?cacert=ca.crt"
        process = start_command("ls", "--pool", address, "--connect-timeout", 600)
        with silent.accept()[0] as connection:
            assert connection.recv(1) == b"\x16"  # A TLS handshake begins with this byte.
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        assert "no answer within" in refusal(address, "--connect-timeout", 0.2)


def test_a_silent_member_is_passed_over(new_member):
    etcd = new_member("by-ip").start()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"etcd+https://127.0.0.1:{silent.getsockname()[1]},{etcd.host}?cacert=ca.crt"
        with towline.Pool(address, peer_timeout=4, connect_timeout=600) as pool:
            assert pool.list() == []


def test_a_learner_is_passed_over(new_member, start_node, refusal):
    voter, learner = new_member().start(), new_member()
    voter.call("cluster/member/add", peerURLs=[learner.peer], isLearner=True)
    both = f"{voter.name}={voter.peer},{learner.name}={learner.peer}"
    learner.launch(initial_cluster=both, initial_cluster_state="existing")
    eventually(lambda: learner.metric("etcd_server_has_leader") == 1)
    assert "not supported for learner" in refusal(f"etcd://{learner.host}")
    address = f"etcd://{learner.host},{voter.host}/tests"
    start_node("--join", address)
    with towline.Pool(address) as pool:
        assert pool.publish("m", TENSORS) == 1
        assert_same(pool.pull("m"), TENSORS)


def test_a_member_without_a_leader_is_passed_over(new_member, start_node, threads, refusal):
    members = cut_off, second, third = [new_member() for _ in range(3)]
    address, direct = f"etcd://{cut_off.host},{second.host}/tests", f"etcd://{third.host}/tests"
    # These limits are too long for a member to be passed over because it is silent.
    patient = {"connect_timeout": 600, "peer_timeout": 2400}
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(contextlib.closing(Switch(members)))
        start_cluster(members)
        start_node("--join", direct, "--peer-timeout", "60")
        publisher = stack.enter_context(towline.Pool(direct, **patient))
        waiter, holder, idle = (
            stack.enter_context(towline.Pool(address, **patient)) for _ in range(3)
        )
        publisher.publish("m", TENSORS)
        pinned = holder["m"]
        waiting = threads.submit(lambda: waiter.wait("m", after=1).version)
        eventually(lambda: cut_off.watchers() == 1)
        assert second.renewals() == 0

        switch.cut_off(cut_off)
        # The watch and the pin's lease move to another member with no call from here.
        eventually(lambda: second.watchers() == 1 and second.renewals() > 0)
        assert publisher.publish("m", TENSORS) == waiting.result(60) == 2
        assert [info.version for info in idle.list()] == [1, 2]
        assert pinned.version == 1
        assert "no leader" in refusal(f"etcd://{cut_off.host}", "--connect-timeout", 1)


def test_a_call_waits_for_an_election(new_member, threads):
    members = staying, leaving = new_member(), new_member()
    start_cluster(members)
    with towline.Pool(f"etcd://{staying.host}", connect_timeout=600) as pool:
        leaving.kill()
        eventually(lambda: staying.metric("etcd_server_has_leader") == 0)
        listing = threads.submit(pool.list)
        assert not concurrent.futures.wait([listing], timeout=0.5).done
        leaving.launch()
        assert listing.result(60) == []
