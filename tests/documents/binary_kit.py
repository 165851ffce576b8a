"""Files in Microsoft's compound format: Outlook's messages and old Word files."""

import struct

SECTOR = 512
SMALL_SECTOR = 64
END = 0xFFFFFFFE
NONE = 0xFFFFFFFF


def compound(tree):
    """A dictionary is a storage, and bytes are a stream. A stream must be under 4,096 bytes."""
    entries = []
    small = bytearray()
    small_table = []

    def add(name, content):
        entry = {"name": name, "kind": 1, "next": NONE, "child": NONE, "start": END, "size": 0}
        entries.append(entry)
        if isinstance(content, dict):
            previous = None
            for key in sorted(content, key=lambda key: (len(key), key.upper())):
                link = (previous, "next") if previous else (entry, "child")
                link[0][link[1]] = len(entries)
                previous = add(key, content[key])
        else:
            entry.update(kind=2, size=len(content), start=chain(small_table, content, SMALL_SECTOR))
            small.extend(padded(content, SMALL_SECTOR))
        return entry

    root = add("Root Entry", tree)
    table = []
    root.update(kind=5, size=len(small), start=chain(table, small, SECTOR))
    small_index = padded(numbers(small_table), SECTOR, b"\xff")
    small_index_start = chain(table, small_index, SECTOR)
    directory = padded(b"".join(map(directory_entry, entries)), SECTOR)
    directory_start = chain(table, directory, SECTOR)
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack("<16x5H10x", 62, 3, 0xFFFE, 9, 6)
    header += numbers([1, directory_start, 0, 4096, small_index_start, len(small_index) // SECTOR, END, 0])
    header = padded(header + numbers([len(table)]), SECTOR, b"\xff")
    index = padded(numbers([*table, 0xFFFFFFFD]), SECTOR, b"\xff")
    return header + padded(small, SECTOR) + small_index + directory + index


def numbers(values):
    return struct.pack(f"<{len(values)}I", *values)


def padded(data, unit, filler=b"\0"):
    return bytes(data) + filler * (-len(data) % unit)


def chain(table, data, unit):
    start = len(table)
    count = len(padded(data, unit)) // unit
    if not count:
        return END
    table.extend([*range(start + 1, start + count), END])
    return start


def directory_entry(entry):
    name = (entry["name"] + "\0").encode("utf-16-le")
    links = (NONE, entry["next"], entry["child"])
    return struct.pack(
        "<64sHBB3I36xIQ", name, len(name), entry["kind"], 1, *links, entry["start"], entry["size"]
    )


def outlook_storage(header_bytes, properties, **storages):
    """`properties` are strings, bytes or numbers, by their ids."""
    streams = {}
    listed = bytes(header_bytes)
    for key, value in properties.items():
        if isinstance(value, int):
            listed += struct.pack("<HHIQ", 3, key, 0, value)
            continue
        kind = 0x1F if isinstance(value, str) else 0x102
        content = value.encode("utf-16-le") if isinstance(value, str) else value
        streams[f"__substg1.0_{key:04X}{kind:04X}"] = content
        listed += struct.pack("<HHIQ", kind, key, 0, len(content))
    return {"__properties_version1.0": listed, **streams, **storages}


def doc(body, header, comment, text_box, raised):
    """`raised` is the range of the body's characters that are raised."""
    stories = [body + "\r", "", header + "\r", "", comment + "\r", "", text_box + "\r", ""]
    text = "".join(stories).encode("cp1252")
    start = 2 * SECTOR
    formatting = bytearray(SECTOR)
    formatting[:9] = numbers([start + raised.start, start + raised.stop]) + bytes([100])
    formatting[200:204] = b"\3\x48\x2a\1"
    formatting[-1] = 1
    pages = numbers([start, start + len(text), 3])
    pieces = b"\2" + numbers([16, 0, len(text)]) + struct.pack("<HIH", 0, 2 * start | 1 << 30, 0)
    head = bytearray(start)
    struct.pack_into("<4H", head, 0, 0xA5EC, 193, 0, 0x409)
    struct.pack_into("<8I", head, 0x4C, *map(len, stories))
    struct.pack_into("<2I", head, 0xFA, 0, len(pages))
    struct.pack_into("<2I", head, 0x1A2, len(pages), len(pieces))
    return compound(
        {"WordDocument": bytes(head) + padded(text, SECTOR) + formatting, "0Table": pages + pieces}
    )
