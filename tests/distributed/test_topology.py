"""Grouping as a function of the link matrix, and the probes behind it."""

from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from braze.distributed import topology
from braze.distributed.topology import Place, arrange, linked_groups, links
from braze.system import cpus


def matrix(count, linked):
    return [[i == j or linked(i, j) for j in range(count)] for i in range(count)]


def cube_mesh(i, j):
    """Two squares with their diagonals, and a link from each corner to its twin."""
    return i // 4 == j // 4 or i % 4 == j % 4


@pytest.mark.parametrize(
    ("count", "linked", "expected"),
    [
        (1, lambda i, j: False, [[0]]),
        (4, lambda i, j: True, [[0, 1, 2, 3]]),
        (4, lambda i, j: False, [[0], [1], [2], [3]]),
        (4, lambda i, j: i % 2 == j % 2, [[0, 2], [1, 3]]),
        (4, lambda i, j: i < j, [[0], [1], [2], [3]]),
        (4, lambda i, j: 0 not in (i, j) or 1 in (i, j), [[0], [1, 2, 3]]),
        (8, lambda i, j: True, [list(range(8))]),
        (8, cube_mesh, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (8, lambda i, j: (i - j) % 8 in (1, 7), [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (16, lambda i, j: True, [list(range(16))]),
        (16, lambda i, j: i // 8 == j // 8, [list(range(8)), list(range(8, 16))]),
        (16, lambda i, j: i % 4 == j % 4, [list(range(n, 16, 4)) for n in range(4)]),
    ],
)
def test_linked_groups(count, linked, expected):
    assert linked_groups(matrix(count, linked)) == expected


@given(st.sampled_from([1, 4, 8, 16]), st.randoms(use_true_random=True), st.floats(0, 1))
def test_groups_are_cliques_that_cannot_merge(count, random, density):
    table = matrix(count, lambda i, j: random.random() < density)

    def is_clique(members):
        return all(table[i][j] and table[j][i] for i, j in combinations(members, 2))

    groups = linked_groups(table)
    assert sorted(each for group in groups for each in group) == list(range(count))
    assert all(map(is_clique, groups))
    assert not any(is_clique(first + second) for first, second in combinations(groups, 2))


def test_teams_stay_within_groups_where_they_can():
    assert arrange(matrix(4, lambda i, j: i % 2 == j % 2), 2) == [[0, 2], [1, 3]]
    assert arrange(matrix(6, lambda i, j: i % 2 == j % 2), 2) == [[0, 2], [1, 3], [4, 5]]
    assert arrange(matrix(8, cube_mesh), 8) == [list(range(8))]


def test_links_follow_hosts_and_peer_access(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda i, j: i % 2 == j % 2)
    places = [topology.locate(torch.device("cuda", index)) for index in range(4)]
    places += [topology.locate(torch.device("cpu"))] * 2
    places += [Place("elsewhere", *each[1:]) for each in (places[0], places[-1])]
    assert linked_groups(links(places)) == [[0, 2], [1, 3], [4, 5], [6], [7]]


def test_cores_come_node_by_node(monkeypatch, tmp_path):
    files = {"node/node0/cpulist": "0,2,4,6", "node/node1/cpulist": "1,3,5-5,7"}
    for cpu in range(8):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
    for name, text in files.items():
        (tmp_path / "system" / name).parent.mkdir(parents=True)
        (tmp_path / "system" / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_DEVICES", tmp_path)
    assert cpus.numa_nodes() == {0: [0, 2, 4, 6], 1: [1, 3, 5, 7]}
    assert topology.cores(frozenset(range(7))) == [{0, 4}, {2, 6}, {1, 5}, {3}]
