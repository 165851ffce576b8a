"""Office files as their programs lay them out, and a small household's papers."""

import io
import zipfile

from tests.harness import wait_until
from tests.pictures.kit import pdf

OFFICE = "http://schemas.openxmlformats.org"
RELATION = f"{OFFICE}/officeDocument/2006/relationships"
WARRANTY = "The warranty ends on 14 March 2031, if the unit is serviced each year."
PRESSURE = "Keep the water pressure between 1 and 2 bar. Top it up with the filling loop."


def zipped(parts):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return out.getvalue()


def relations(*targets):
    rows = "".join(
        f'<Relationship Id="r{at}" Type="{RELATION}/{kind}" Target="{to}"/>'
        for at, (kind, to) in enumerate(targets)
    )
    return f'<Relationships xmlns="{OFFICE}/package/2006/relationships">{rows}</Relationships>'


def package(main, kind, parts):
    kind = f"application/vnd.openxmlformats-officedocument.{kind}.main+xml"
    override = f'<Override PartName="/{main}" ContentType="{kind}"/>'
    types = f'<Types xmlns="{OFFICE}/package/2006/content-types">{override}</Types>'
    return zipped({"[Content_Types].xml": types, "_rels/.rels": relations(("officeDocument", main)), **parts})


def docx(*runs):
    """A run is its text, or its properties and its text."""
    pairs = [("", run) if isinstance(run, str) else run for run in runs]
    body = "".join(
        f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>' for look, text in pairs
    )
    names = f'xmlns:w="{OFFICE}/wordprocessingml/2006/main"'
    xml = f"<w:document {names}><w:body><w:p>{body}</w:p></w:body></w:document>"
    return package("word/document.xml", "wordprocessingml.document", {"word/document.xml": xml})


def xlsx(**sheets):
    names = f'xmlns="{OFFICE}/spreadsheetml/2006/main" xmlns:r="{RELATION}"'
    listed = "".join(
        f'<sheet name="{name}" sheetId="{at + 1}" r:id="r{at}"/>' for at, name in enumerate(sheets)
    )
    parts = {
        "xl/workbook.xml": f"<workbook {names}><sheets>{listed}</sheets></workbook>",
        "xl/_rels/workbook.xml.rels": relations(*(("worksheet", f"{name}.xml") for name in sheets)),
    }
    for name, row in sheets.items():
        cells = "".join(f'<c t="inlineStr"><is><t>{cell}</t></is></c>' for cell in row)
        parts[f"xl/{name}.xml"] = f"<worksheet {names}><sheetData><row>{cells}</row></sheetData></worksheet>"
    return package("xl/workbook.xml", "spreadsheetml.sheet", parts)


def pptx(text):
    names = f'xmlns:p="{OFFICE}/presentationml/2006/main"'
    names += f' xmlns:a="{OFFICE}/drawingml/2006/main" xmlns:r="{RELATION}"'
    shape = f"<p:sp><p:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></p:txBody></p:sp>"
    slides = '<p:sldIdLst><p:sldId id="256" r:id="r0"/></p:sldIdLst>'
    parts = {
        "ppt/presentation.xml": f"<p:presentation {names}>{slides}</p:presentation>",
        "ppt/_rels/presentation.xml.rels": relations(("slide", "slides/slide1.xml")),
        "ppt/slides/slide1.xml": f"<p:sld {names}><p:cSld><p:spTree>{shape}</p:spTree></p:cSld></p:sld>",
    }
    return package("ppt/presentation.xml", "presentationml.presentation", parts)


def odt(text):
    names = " ".join(
        f'xmlns:{each}="urn:oasis:names:tc:opendocument:xmlns:{each}:1.0"'
        for each in ("office", "text", "style")
    )
    look = '<style:text-properties style:text-position="33% 80%"/>'
    style = f'<style:style style:name="T1" style:family="text">{look}</style:style>'
    body = f"<office:body><office:text><text:p>{text}</text:p></office:text></office:body>"
    inner = f"<office:automatic-styles>{style}</office:automatic-styles>{body}"
    content = f"<office:document-content {names}>{inner}</office:document-content>"
    return zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})


def epub(html):
    root = '<rootfile full-path="book.opf" media-type="application/oebps-package+xml"/>'
    items = '<manifest><item id="one" href="one.xhtml" media-type="application/xhtml+xml"/></manifest>'
    items += '<spine><itemref idref="one"/></spine>'
    space = "urn:oasis:names:tc:opendocument:xmlns:container"
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": f'<container xmlns="{space}"><rootfiles>{root}</rootfiles></container>',
            "book.opf": f'<package xmlns="http://www.idpf.org/2007/opf">{items}</package>',
            "one.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{html}</body></html>',
        }
    )


def manual(pages=60):
    """The warranty is on page 41, and the pressure on page 7."""
    texts = [
        f"Section {at}. Keep the panel clean and dry, and do not cover the vents." for at in range(pages)
    ]
    texts[6], texts[40] = PRESSURE, WARRANTY
    return pdf(*texts)


def papers(folder):
    (folder / "letters").mkdir(parents=True)
    (folder / "Boiler manual.pdf").write_bytes(manual())
    (folder / "letters/school.docx").write_bytes(
        docx("The class trip to the aquarium leaves on Tuesday at eight.")
    )
    (folder / "letters/vet.txt").write_text("Our dog needs her next vaccination in October.")
    return folder


def library_named(device, name):
    return next((each for each in device.get("/libraries")["libraries"] if each["name"] == name), None)


def indexed(device, name, files):
    """The library, once it has read this many files."""

    def done():
        found = library_named(device, name)
        return found and found["listed"] and (found["files"], found["waiting"]) == (files, 0) and found

    return wait_until(done, seconds=300)  # Indexing has a low priority, so a busy machine all but stops it.


def found(device, library, query, **fields):
    reply = device.call("POST", f"/v1/vector_stores/{library['id']}/search", {"query": query, **fields})
    return [
        (each["filename"], each["attributes"].get("page")) for each in reply.raise_for_status().json()["data"]
    ]


def places(answer):
    return [(each["name"], each.get("page")) for each in answer["search"].get("sources", ())]
