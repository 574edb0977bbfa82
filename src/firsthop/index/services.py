"""Constructs the services of an open index, each at most once, and closes them in a fixed order.

Every service is imported and constructed on first access, so that a command loads only what it uses.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from firsthop.index.context import Index

if TYPE_CHECKING:
    from firsthop.index.ard.registry import ArdRegistry
    from firsthop.index.catalogue.response_cache import CatalogueResponseCache
    from firsthop.index.catalogue.sources import SourceManager
    from firsthop.index.checkpoint_signer import CheckpointSigner
    from firsthop.index.evidence import EvidenceService
    from firsthop.index.federation.admission import PeerAdmission
    from firsthop.index.federation.crawler import Crawler
    from firsthop.index.federation.inbound_crawlers import InboundCrawlerRecorder
    from firsthop.index.federation.peers import PeerManager
    from firsthop.index.listings.descriptor_reader import DescriptorReader
    from firsthop.index.listings.review import ListingReview
    from firsthop.index.listings.updater import ListingUpdater
    from firsthop.index.mirrors.manager import MirrorManager
    from firsthop.index.operator_tokens import OperatorTokens
    from firsthop.index.registry.feed import ChangeFeed
    from firsthop.index.registry.lookup import BindingLookup
    from firsthop.index.registry.operator import OperatorService
    from firsthop.index.registry.revocation_check import RevocationChecker
    from firsthop.index.registry.service import RegistryService
    from firsthop.index.registry.transaction import BatchWriter
    from firsthop.index.search.jobs import SearchIndexer
    from firsthop.index.search.service import CatalogueSearch
    from firsthop.index.servers.derivation import ServerViewUpdater
    from firsthop.index.witnessing import WitnessSubmitter

# Queued writes are committed first. The recorder's task uses the admission's fetcher, so it stops before it.
_CLOSE_ORDER = (
    "writer",
    "crawler_recorder",
    "listing_updater",
    "descriptor_reader",
    "search",
    "sources",
    "mirrors",
    "admission",
    "evidence",
    "witness_submitter",
)


class Services:
    """The services of `index` in one process. `aclose` closes them and the database."""

    def __init__(self, index: Index) -> None:
        self.index = index

    @cached_property
    def writer(self) -> BatchWriter:
        """The group commit queue for registry writes."""
        from firsthop.index.registry.transaction import BatchWriter

        return BatchWriter(self.index)

    @cached_property
    def evidence(self) -> EvidenceService:
        """The evidence providers. Raises ConfigurationError if their settings are invalid."""
        from firsthop.index.evidence import EvidenceService

        return EvidenceService(self.index)

    @cached_property
    def registry(self) -> RegistryService:
        """The entry point for publishers' statements."""
        from firsthop.index.registry.service import RegistryService

        return RegistryService(self.index, self.writer, self.evidence)

    @cached_property
    def operator(self) -> OperatorService:
        """Operator actions on bindings."""
        from firsthop.index.registry.operator import OperatorService

        return OperatorService(self.index, self.writer)

    @cached_property
    def lookup(self) -> BindingLookup:
        """Exact lookup of bindings."""
        from firsthop.index.registry.lookup import BindingLookup

        return BindingLookup(self.index)

    @cached_property
    def revocation_checker(self) -> RevocationChecker:
        """The signed revocation check of direct results."""
        from firsthop.index.registry.revocation_check import RevocationChecker

        return RevocationChecker(self.index)

    @cached_property
    def change_feed(self) -> ChangeFeed:
        """The feed of changed bindings."""
        from firsthop.index.registry.feed import ChangeFeed

        return ChangeFeed(self.index)

    @cached_property
    def checkpoint_signer(self) -> CheckpointSigner:
        """The signer of transparency log checkpoints."""
        from firsthop.index.checkpoint_signer import CheckpointSigner

        return CheckpointSigner(self.index)

    @cached_property
    def witness_submitter(self) -> WitnessSubmitter:
        """The collector of witnesses' cosignatures."""
        from firsthop.index.witnessing import WitnessSubmitter

        return WitnessSubmitter(self.index, self.checkpoint_signer)

    @cached_property
    def operator_tokens(self) -> OperatorTokens:
        """The tokens for the admin API and the console."""
        from firsthop.index.operator_tokens import OperatorTokens

        return OperatorTokens(self.index)

    @cached_property
    def sources(self) -> SourceManager:
        """The sources of local catalogue entries."""
        from firsthop.index.catalogue.sources import SourceManager

        return SourceManager(self.index)

    @cached_property
    def catalogue_cache(self) -> CatalogueResponseCache:
        """The cache of encoded catalogue responses."""
        from firsthop.index.catalogue.response_cache import CatalogueResponseCache

        return CatalogueResponseCache(self.index)

    @cached_property
    def admission(self) -> PeerAdmission:
        """Admission of peers. It owns the fetcher for all federation requests."""
        from firsthop.index.federation.admission import PeerAdmission

        return PeerAdmission(self.index)

    @cached_property
    def crawler(self) -> Crawler:
        """The crawler of peers' catalogues."""
        from firsthop.index.federation.crawler import Crawler

        return Crawler(self.index, self.admission)

    @cached_property
    def crawler_recorder(self) -> InboundCrawlerRecorder:
        """The recorder of inbound crawler headers."""
        from firsthop.index.federation.inbound_crawlers import InboundCrawlerRecorder

        return InboundCrawlerRecorder(self.index, self.admission)

    @cached_property
    def search(self) -> CatalogueSearch:
        """Catalogue search."""
        from firsthop.index.search.service import CatalogueSearch

        return CatalogueSearch(self.index)

    @cached_property
    def search_indexer(self) -> SearchIndexer:
        """The indexer that updates this node's search snapshot."""
        from firsthop.index.search.jobs import SearchIndexer

        return SearchIndexer(self.index)

    @cached_property
    def listing_review(self) -> ListingReview:
        """The operator's queue of listings."""
        from firsthop.index.listings.review import ListingReview

        return ListingReview(self.index, self.writer)

    @cached_property
    def descriptor_reader(self) -> DescriptorReader:
        """The guarded reader of descriptors that publishers name."""
        from firsthop.index.listings.descriptor_reader import DescriptorReader

        return DescriptorReader(self.index)

    @cached_property
    def listing_updater(self) -> ListingUpdater:
        """The job that turns listings into catalogue entries."""
        from firsthop.index.listings.updater import ListingUpdater

        return ListingUpdater(self.index, self.descriptor_reader)

    @cached_property
    def server_view(self) -> ServerViewUpdater:
        """The updater of the servers that the MCP Registry API and ARD return."""
        from firsthop.index.servers.derivation import ServerViewUpdater

        return ServerViewUpdater(self.index)

    @cached_property
    def ard_registry(self) -> ArdRegistry:
        """The catalogue as an ARD registry."""
        from firsthop.index.ard.registry import ArdRegistry

        return ArdRegistry(self.index, self.search, self.server_view)

    @cached_property
    def mirrors(self) -> MirrorManager:
        """The mirrors of other MCP registries."""
        from firsthop.index.mirrors.manager import MirrorManager

        return MirrorManager(self.index)

    def create_peer_manager(self, *, any_size: bool = False) -> PeerManager:
        """Return a peer manager. Unless `any_size` is set, it defers large catalogues to the jobs."""
        from firsthop.index.federation.peers import PeerManager

        return PeerManager(self.index, self.admission, self.crawler, any_size=any_size)

    async def aclose(self) -> None:
        """Close the services that were constructed, then the database."""
        for name in _CLOSE_ORDER:
            if name in vars(self):
                await getattr(self, name).aclose()
        await self.index.db.aclose()
