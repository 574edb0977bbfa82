import asyncio


async def test_concurrent_writes_share_transaction(services):
    async def write_after_delay(iteration_count):
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        return await services.writer.run_operation(lambda transaction: transaction)

    transactions = await asyncio.gather(
        *(write_after_delay(iteration_count) for iteration_count in range(100))
    )
    assert [transactions.count(transaction) for transaction in dict.fromkeys(transactions)] == [64, 36]
