"""Where the token comes from if the user gives none."""

import os
import socket
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch.distributed as dist

import reshard
from jobs import Job, run
from reshard._control.store_group import job_token
from reshard._rendezvous.token import Token
from toys import Columns, Rows, alone, failure_of

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture
def home(monkeypatch):
    """It is empty, and so is the folder for temporary files. Other users can reach both."""
    root = Path(tempfile.mkdtemp())
    root.chmod(0o755)
    for name, mode in ("home", 0o755), ("tmp", 0o1777):
        (root / name).mkdir()
        (root / name).chmod(mode)
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("HOME", str(root / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(root / "tmp"))
    return root / "home"


def become_nobody():
    os.setegid(NOBODY)
    os.seteuid(NOBODY)


def as_nobody(action):
    def main(rank):
        become_nobody()
        result = action()
        os.seteuid(0)
        return result

    return run(Job(main, distributed=False))[0][0]


def test_processes_that_start_together_make_one_private_token(home):
    def main(rank):
        os.umask(0)
        dist.barrier()
        return Token.find(None)

    (tokens,) = run(Job(main, 4))
    file = home / ".config/reshard/token"
    assert set(tokens) == {Token(file.read_bytes().strip(), file)}
    assert len(tokens[0].key) == 64
    assert tokens[0].key.decode() not in repr(tokens[0])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert list(file.parent.iterdir()) == [file]


def test_the_files_text_serves_as_the_variable_on_another_host(home, monkeypatch):
    own = Token.find(None)
    monkeypatch.setenv("RESHARD_TOKEN", own.file.read_text().strip())
    assert Token.find(None) == Token(own.key)


def test_no_file_is_made_for_one_who_has_a_token(home):
    assert Token.find("given") == Token(b"given")
    assert not list(home.iterdir())


def swap_for_pipe(file):
    file.unlink()
    os.mkfifo(file, 0o600)


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda file: file.chmod(0o640), "token is open to other users, with the mode 640"),
        (lambda file: file.chmod(0o602), "token is open to other users"),
        (lambda file: file.parent.chmod(0o777), "reshard is open to other users"),
        (lambda file: file.write_text("\n"), "holds no token"),
        (swap_for_pipe, "holds no token"),
        pytest.param(lambda file: os.chown(file, NOBODY, -1), "token belongs to the user 65534", marks=needs_root),
        pytest.param(lambda file: os.chown(file.parent, NOBODY, -1), "reshard belongs to the user", marks=needs_root),
    ],
)
def test_a_file_that_others_could_know_is_refused(damage, phrase, home):
    damage(Token.find(None).file)
    for make in (lambda: reshard.Sender(Rows(), "127.0.0.1:0"), lambda: reshard.Receiver(Columns(), "127.0.0.1:1")):
        failure = failure_of(make)
        assert failure.startswith("InputError")
        assert phrase in failure
        assert "set RESHARD_TOKEN" in failure


def test_a_missing_home_gives_way_to_a_temporary_folder(home):
    home.rmdir()
    assert Token.find(None) == Token.find(None)
    assert Token.find(None).file == home.parent / f"tmp/reshard-{os.geteuid()}/token"
    assert not home.exists()


@needs_root
def test_a_home_that_is_read_only_or_anothers_is_left_alone(home):
    os.chown(home, NOBODY, -1)
    home.chmod(0o555)
    assert as_nobody(lambda: Token.find(None)).file == home.parent / f"tmp/reshard-{NOBODY}/token"
    assert Token.find(None).file == home.parent / "tmp/reshard-0/token"
    assert not list(home.iterdir())


@needs_root
def test_a_temporary_folder_that_another_user_has_laid_out_is_refused(home):
    home.rmdir()
    as_nobody(lambda: (home.parent / "tmp/reshard-0").symlink_to(home.parent))
    assert "reshard-0 belongs to the user 65534" in failure_of(lambda: Token.find(None))


def test_with_no_folder_at_all_the_error_names_the_variable(home, monkeypatch):
    home.rmdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    assert "set RESHARD_TOKEN" in failure_of(lambda: Token.find(None))


@needs_root
def test_another_user_can_neither_get_nor_set_the_weights(home, address):
    def both():
        options = reshard.Options(timeout=20)
        for first, second in (0, NOBODY), (NOBODY, 0):
            os.seteuid(first)
            sender = reshard.Sender(Rows(), address, options=options)
            os.seteuid(0)
            os.seteuid(second)
            receiver = reshard.Receiver(sink := Columns(), address, options=options)
            os.seteuid(0)
            assert "has another token" in failure_of(receiver._link.receive)
            assert sink.is_untouched()
            sender.close()

    alone(both)


def test_the_users_token_does_not_admit_through_a_relay(home):
    def both():
        def copy(source, target):
            with suppress(OSError):
                while chunk := source.recv(1 << 16):
                    target.sendall(chunk)

        def relay():
            client, server = listener.accept()[0], socket.create_connection(sender.address.split(":"))
            threading.Thread(target=copy, args=(server, client), daemon=True).start()
            copy(client, server)

        sender = reshard.Sender(Rows(), "127.0.0.1:0")
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=relay, daemon=True).start()
        receiver = reshard.Receiver(Columns(), f"127.0.0.1:{listener.getsockname()[1]}")
        assert "through a proxy or NAT; for that, set RESHARD_TOKEN" in failure_of(receiver.receive)

    alone(both)


def test_a_jobs_token_is_new_and_shared_but_never_in_the_store(home):
    def main(rank):
        tokens = [job_token(None, 60), job_token(None, 60)]
        assert job_token("given", 60) == "given"
        assert "rank 1 has a token, but rank 0 has none" in failure_of(lambda: job_token("given" * (rank == 1), 60))
        os.environ["RESHARD_TOKEN"] = "set"
        assert job_token(None, 60) == "set"
        (log,) = home.parent.glob("tmp/*/0")  # A FileStore keeps all that was ever written.
        assert b"reshard/" in log.read_bytes()
        assert not any(token.encode() in log.read_bytes() for token in tokens)
        dist.barrier()
        return tuple(tokens)

    (tokens,) = map(set, run(Job(main, 3)))
    assert len(tokens) == 1
    assert len(set(tokens.pop())) == 2
    assert not list(home.iterdir())
