"""Rollback detection through the real publisher's checkpoint header."""

import pytest

from firsthop import Unavailable
from firsthop.index import backup
from tests.support.registry_simulator import CARD
from tests.support.simulated_deployment import DIRECT_URL, DOMAIN


def test_rollback_is_detected_after_an_earlier_accepted_loss(create_deployment):
    with create_deployment(DOMAIN) as deployment:
        deployment.restore_backup(deployment.create_backup())
        backup.complete_recovery(deployment.index, accept_loss=True)
        owner = deployment.get_publisher("owner")
        owner.publish(owner.did, DIRECT_URL, CARD)
        snapshot_directory = deployment.create_backup()
        owner.revoke(owner.did)
        deployment.restore_backup(snapshot_directory)
        backup.complete_recovery(deployment.index)  # A disk snapshot is in service from the start.
        with pytest.raises(Unavailable):
            owner.status()
        assert deployment.index.identity.recovery_pending
