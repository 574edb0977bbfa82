"""Lays out the federation graph in three columns: this index, its peers, and the candidates they list."""

from collections.abc import Sequence
from typing import NamedTuple

from firsthop.index.federation.models import Peer, PeerCandidate

_MAX_COLUMN_NODES, _ROW_HEIGHT = 12, 62


class GraphLayout(NamedTuple):
    """SVG coordinates. A node is paired with the y of its center; an edge is the y of its two nodes."""

    height: int
    peers: list[tuple[Peer, int]]
    candidates: list[tuple[PeerCandidate, int]]
    candidate_edges: list[tuple[int, int]]
    peer_edges: list[tuple[int, int]]
    omitted_count: int


def compute_graph_layout(peers: Sequence[Peer], candidates: Sequence[PeerCandidate]) -> GraphLayout:
    """Position the first `peers`, and those `candidates` that an admitted one of them lists."""
    visible_peers = peers[:_MAX_COLUMN_NODES]
    admitted = [peer for peer in visible_peers if peer.standing == "admitted"]
    visible_candidates = [
        candidate for peer in admitted for candidate in candidates if candidate.listed_by == peer.url
    ][:_MAX_COLUMN_NODES]
    height = _ROW_HEIGHT * max(len(visible_peers), len(visible_candidates), 2)
    peer_y, candidate_y = (
        _center_nodes([peer.url for peer in visible_peers], height),
        _center_nodes([candidate.url for candidate in visible_candidates], height),
    )
    edges = [(peer_y[peer.url], url) for peer in admitted for url in peer.lists]
    peer_pairs = [(y, peer_y[url]) for y, url in edges if peer_y.get(url, y) != y]
    return GraphLayout(
        height,
        [(peer, peer_y[peer.url]) for peer in visible_peers],
        [(candidate, candidate_y[candidate.url]) for candidate in visible_candidates],
        [(y, candidate_y[url]) for y, url in edges if url in candidate_y],
        sorted({(min(pair), max(pair)) for pair in peer_pairs}),
        len(peers) + len(candidates) - len(visible_peers) - len(visible_candidates),
    )


def _center_nodes(urls: list[str], height: int) -> dict[str, int]:
    first_y = (height - _ROW_HEIGHT * (len(urls) - 1)) // 2
    return {url: first_y + _ROW_HEIGHT * row_index for row_index, url in enumerate(urls)}
