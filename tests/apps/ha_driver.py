"""A small Home Assistant, run by its own Python: `ha_driver.py PORT`, in an empty folder.

Each line of input is a JSON list of a method of Home and its arguments, and gets one line of JSON back.
The usual bootstrap is not used, because it starts discovery, analytics and the cloud.
"""

import asyncio
import json
import logging
import sys
import traceback
import wave
from pathlib import Path

from homeassistant import auth, bootstrap, config_entries, core, core_config, loader
from homeassistant.components.homeassistant.exposed_entities import async_expose_entity
from homeassistant.components.network import util as network
from homeassistant.helpers import area_registry, entity_registry
from homeassistant.setup import async_setup_component


class Home:
    async def start(self, port):
        # It would look for its own address by opening a socket towards a public one.
        network.async_get_source_ip = lambda _: "127.0.0.1"
        self.hass = hass = core.HomeAssistant(str(Path.cwd()))
        hass.config.skip_pip = True
        config = {
            "http": {"server_host": ["127.0.0.1"], "server_port": port},
            "input_boolean": {"porch": {"name": "Porch light"}, "kitchen": {"name": "Kitchen light"}},
        }
        loader.async_setup(hass)
        hass.config_entries = config_entries.ConfigEntries(hass, config)
        await loader.async_get_custom_components(hass)
        assert await bootstrap.async_load_base_functionality(hass)
        hass.auth = await auth.auth_manager_from_config(hass, [], [])
        assert await async_setup_component(hass, "homeassistant", config)
        await core_config.async_process_ha_core_config(hass, {})
        for domain in ("http", "input_boolean", "conversation", "camera", "ai_task"):
            assert await async_setup_component(hass, domain, config), domain
        await hass.async_start()
        entities = entity_registry.async_get(hass)
        entities.async_get_or_create("sensor", "test", "greenhouse", suggested_object_id="greenhouse")
        await self.set_thermometer("20")
        for entity in ("input_boolean.porch", "input_boolean.kitchen", "sensor.greenhouse"):
            room = area_registry.async_get(hass).async_create(entity.partition(".")[2].title())
            entities.async_update_entity(entity, area_id=room.id)
            async_expose_entity(hass, "conversation", entity, True)

    async def add_integration(self, domain, forms):
        return await self._fill(self.hass.config_entries.flow, domain, forms)

    async def add_subentry(self, entry, kind, forms):
        return await self._fill(self.hass.config_entries.subentries, (entry, kind), forms)

    async def call(self, domain, service, data):
        services = self.hass.services
        answers = services.supports_response(domain, service) is not core.SupportsResponse.NONE
        return await services.async_call(domain, service, data, blocking=True, return_response=answers)

    async def state(self, entity):
        return self.hass.states.get(entity).state

    async def set_thermometer(self, degrees):
        attributes = {
            "friendly_name": "Greenhouse temperature",
            "unit_of_measurement": "°C",
            "device_class": "temperature",
        }
        self.hass.states.async_set("sensor.greenhouse", degrees, attributes)

    async def assist(self, listener, agent, speaker, question, answer):
        """Runs a pipeline from one file to another, and returns what it heard."""
        assert await async_setup_component(self.hass, "assist_pipeline", {})
        from homeassistant.components import assist_pipeline, stt, tts

        pipeline = await assist_pipeline.async_create_default_pipeline(
            self.hass, listener, speaker, "hearthd"
        )
        await assist_pipeline.async_update_pipeline(self.hass, pipeline, conversation_engine=agent)

        async def microphone():
            with wave.open(question) as sound:
                while chunk := sound.readframes(512):
                    yield chunk

        events = {}
        await assist_pipeline.async_pipeline_from_audio_stream(
            self.hass,
            context=core.Context(),
            event_callback=lambda event: events.update({event.type: event.data}),
            stt_metadata=stt.SpeechMetadata("", stt.AudioFormats.WAV, stt.AudioCodecs.PCM, 16, 16000, 1),
            stt_stream=microphone(),
            pipeline_id=pipeline.id,
        )
        assert "error" not in events, events["error"]
        spoken = tts.async_get_stream(self.hass, events["tts-end"]["tts_output"]["token"])
        audio = b"".join([chunk async for chunk in spoken.async_stream_result()])
        await asyncio.to_thread(Path(answer).write_bytes, audio)
        return events["stt-end"]["stt_output"]["text"]

    async def components(self):
        return sorted(self.hass.config.components)

    async def _fill(self, flows, handler, forms):
        """Submits each form in turn. Returns the entry, its new entities and the choices on offer."""
        registry, offered = entity_registry.async_get(self.hass), {}
        before = set(registry.entities)
        step = await flows.async_init(handler, context={"source": "user"})
        for form in forms:
            assert step["type"] == "form" and not step.get("errors"), step
            for field, selector in step["data_schema"].schema.items():
                offered[str(field)] = getattr(selector, "config", {}).get("options")
            step = await flows.async_configure(step["flow_id"], form)
        assert step["type"] == "create_entry", step
        await self.hass.async_block_till_done()
        entry = step["result"] if "result" in step else self.hass.config_entries.async_get_entry(handler[0])
        return {
            "entry": entry.entry_id,
            "data": dict(entry.data),
            "kinds": sorted(entry.supported_subentry_types),
            "entities": sorted(set(registry.entities) - before),
            "offered": offered,
        }


async def main():
    home = Home()
    await home.start(int(sys.argv[1]))
    while line := await asyncio.to_thread(sys.stdin.readline):
        method, *arguments = json.loads(line)
        try:
            async with asyncio.timeout(300):
                reply = {"result": await getattr(home, method)(*arguments)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        print(json.dumps(reply, default=str), flush=True)
    await home.hass.async_stop()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    asyncio.run(main())
