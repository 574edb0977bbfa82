"""`apply` of 1,000 names, compared with a loop over `Publisher.publish`."""

import itertools

from benchmarks.harness import LoadResult, measure_mean_seconds
from firsthop import Manifest, Publisher
from firsthop.client.state import create_key_file
from firsthop.demo.sandbox import Sandbox
from tests.support.manifests import create_binding, write_manifest
from tests.support.publishing import publish_domain_proof

_NAME_COUNT = 1000


def run_benchmarks(bench):
    directory, run_numbers = bench.create_scratch_directory(), itertools.count()
    with (
        Sandbox(directory) as sandbox,
        bench.create_server(directory / "data", *sandbox.server_arguments) as server,
    ):

        def prepare_run():
            """Return a new key file, and bindings under a new domain whose proof lists that key."""
            domain = f"fleet{next(run_numbers)}.example"
            key_path = directory / f"{domain}.key"
            publish_domain_proof(sandbox, domain, server.url, create_key_file(key_path).public.did)
            return key_path, [
                create_binding(f"a{n}@{domain}", f"https://{domain}/{n}.json", subject_type="agent-name")
                for n in range(_NAME_COUNT)
            ]

        def measure_loop():
            key_path, bindings = prepare_run()
            with Publisher(server.url, key_path) as publisher:
                seconds = measure_mean_seconds(lambda: [publisher.publish(**binding) for binding in bindings])
            return LoadResult(_NAME_COUNT / seconds, 0)

        def measure_apply():
            key_path, bindings = prepare_run()
            path = write_manifest(directory / "agents.toml", bindings)
            with Publisher(server.url, key_path) as publisher:
                seconds = measure_mean_seconds(
                    lambda: publisher.apply_plan(publisher.create_plan(Manifest.read(path)))
                )
            return LoadResult(_NAME_COUNT / seconds, 0)

        results = bench.measure_interleaved(loop=measure_loop, apply=measure_apply)
        bench.report_figure("library publish in a loop, 1,000 names", results["loop"].rate, "/s")
        bench.report_figure("library apply, 1,000 names", results["apply"].rate, "/s")
        ratio = results["apply"].rate / results["loop"].rate
        bench.report_figure("library apply, 1,000 names, against the loop", ratio, "×", at_least=3)
        key_path, bindings = prepare_run()
        path = write_manifest(directory / "agents.toml", bindings)
        for label in ("CLI apply, 1,000 new names", "CLI apply, 1,000 unchanged names"):
            bench.report_command(label, "apply", path, "--index", server.url, "--key", key_path)
        bench.report_command("CLI export dns, 1,000 names", "export", "dns", path, "--domain", key_path.stem)
