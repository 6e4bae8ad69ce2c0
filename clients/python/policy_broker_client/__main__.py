from policy_broker_client.signals import quiet_interrupts


def main() -> None:
    with quiet_interrupts():
        from policy_broker_client import cli

        cli.main()


if __name__ == "__main__":
    main()
