from hotshoe.plugin import Availability, PlatformSpec, hookimpl


@hookimpl
def hotshoe_platforms():
    def probe():
        return Availability(True, "simulated")

    return [PlatformSpec(name="faulty", api_version=1, platform="tests.server.faulty:Faulty", probe=probe, priority=-1)]
