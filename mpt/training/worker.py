"""The process that torchrun starts."""

from mpt.worker.context import WorkerContext


def main() -> None:
    # Attached before torch is imported, so that a signal or an error during the import is handled.
    with WorkerContext.attach() as life:
        from mpt.distributed.group import Group
        from mpt.distributed.rendezvous import join
        from mpt.training.run import train

        join(life)
        life.finish(train(life.job, Group(), life))


if __name__ == "__main__":
    main()
