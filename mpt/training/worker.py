"""The process that torchrun starts."""

from mpt.launch.lifeline import Lifeline


def main() -> None:
    # Attached before torch is imported, so that a signal or an error during the import is handled.
    with Lifeline.attach() as life:
        from mpt.parallel.group import Group
        from mpt.parallel.rendezvous import join
        from mpt.training.run import train

        join(life)
        life.finish(train(life.job, Group(), life))


if __name__ == "__main__":
    main()
