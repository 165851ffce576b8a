"""Documents with a marked word, such as zqheader, in each place that their format has for text."""

import io
import re
import struct
import zipfile

from PIL import Image

from tests.documents.binary_kit import compound, doc, outlook_storage
from tests.documents.kit import OFFICE, RELATION, epub, package, relations, zipped
from tests.pictures.kit import saved

MARK = re.compile(r"zq[a-z]+")
NAMES = (
    f'xmlns:w="{OFFICE}/wordprocessingml/2006/main" xmlns:p="{OFFICE}/presentationml/2006/main"'
    f' xmlns:a="{OFFICE}/drawingml/2006/main" xmlns:c="{OFFICE}/drawingml/2006/chart" xmlns:r="{RELATION}"'
    f' xmlns="{OFFICE}/spreadsheetml/2006/main" xmlns:v="urn:schemas-microsoft-com:vml"'
    f' xmlns:x="{OFFICE}/drawingml/2006/spreadsheetDrawing"'
)
OPEN_NAMES = (
    'xmlns:xlink="http://www.w3.org/1999/xlink" xmlns:dc="http://purl.org/dc/elements/1.1/" '
    + " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{"drawing" if name == "draw" else name}:1.0"'
        for name in ("office", "text", "style", "table", "draw", "form", "chart", "presentation")
    )
)


def picture(width=800, height=600, kind="PNG"):
    return saved(Image.new("RGB", (width, height), "grey"), kind)


def marks_in(data):
    """Every mark that was written into the file, found without knowing its format."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = b" ".join(map(archive.read, archive.namelist()))
    wide = re.findall(rb"z\0q\0(?:[a-z]\0)+", data)
    return {*MARK.findall(data.decode("latin-1")), *(mark.decode("utf-16-le") for mark in wide)}


def part(tag, content):
    return f"<{tag} {NAMES}>{content}</{tag}>"


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def drawn(text):
    return f"<a:p><a:r><a:t>{text}</a:t></a:r></a:p>"


def chart():
    def title(text):
        return f"<c:title><c:tx><c:rich>{drawn(text)}</c:rich></c:tx></c:title>"

    def cached(role, value):
        point = f'<c:pt idx="0"><c:v>{value}</c:v></c:pt>'
        return f"<c:{role}><c:strRef><c:strCache>{point}</c:strCache></c:strRef></c:{role}>"

    series = cached("tx", "zqseries") + cached("cat", "zqcategory") + cached("val", "zqvalue")
    plot = f"<c:barChart><c:ser>{series}</c:ser></c:barChart><c:valAx>{title('zqaxis')}</c:valAx>"
    return part("c:chartSpace", f"<c:chart>{title('zqchart')}<c:plotArea>{plot}</c:plotArea></c:chart>")


def word_field(settings, label):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
    return f'<w:p>{begin}<w:r><w:fldChar w:fldCharType="end"/></w:r>{run(label)}</w:p>'


def word_file(body, related=None):
    """`related` has the content of each further part, by its kind and its name."""
    related = related or {}
    parts = {f"word/{name}": content for (_, name), content in related.items()}
    parts["word/_rels/document.xml.rels"] = relations(*related)
    parts["word/document.xml"] = part("w:document", f"<w:body>{body}</w:body>")
    return package("word/document.xml", "wordprocessingml.document", parts)


def word():
    references = "".join(
        f'<w:r><w:{kind}Reference w:id="2"/></w:r>' for kind in ("footnote", "endnote", "comment")
    )
    box = f"<v:shape><v:textbox><w:txbxContent>{paragraph('zqbox')}</w:txbxContent></v:textbox></v:shape>"
    spanning = f'<w:tc><w:tcPr><w:vMerge w:val="restart"/></w:tcPr>{paragraph("zqspan")}</w:tc>'
    covered = "<w:tc><w:tcPr><w:vMerge/></w:tcPr><w:p/></w:tc>"
    rows = f"<w:tr>{spanning}<w:tc>{paragraph('zqupper')}</w:tc></w:tr>"
    rows += f"<w:tr>{covered}<w:tc>{paragraph('zqlower')}</w:tc></w:tr>"
    body = [
        f"<w:p>{run('zqbody')}{references}<w:ins>{run(' zqinserted')}</w:ins></w:p>",
        '<w:p><w:r><w:drawing><c:chart r:id="r0"/></w:drawing></w:r></w:p>',
        f"<w:p><w:r><w:pict>{box}</w:pict></w:r></w:p>",
        f"<w:sdt><w:sdtContent>{paragraph('zqcontrol')}</w:sdtContent></w:sdt>",
        f"<w:p><w:r><w:ruby><w:rt>{run('zqguide')}</w:rt><w:rubyBase>{run('zqbase')}</w:rubyBase></w:ruby></w:r></w:p>",
        f"<w:tbl>{rows}</w:tbl>",
        word_field("<w:checkBox><w:checked/></w:checkBox>", "zqticked"),
        word_field('<w:checkBox><w:default w:val="0"/></w:checkBox>', "zqunticked"),
        word_field(
            '<w:ddList><w:result w:val="1"/><w:listEntry/><w:listEntry w:val="zqchoice"/></w:ddList>',
            "",
        ),
    ]
    watermark = '<w:p><w:r><w:pict><v:shape><v:textpath string="zqwatermark"/></v:shape></w:pict></w:r></w:p>'
    related = {
        ("chart", "chart.xml"): chart(),
        ("header", "header.xml"): part("w:hdr", paragraph("zqheader") + watermark),
        ("footer", "footer.xml"): part("w:ftr", paragraph("zqfooter")),
    }
    for kind in ("footnote", "endnote", "comment"):
        note = f'<w:{kind} w:id="2">{paragraph("zq" + kind)}</w:{kind}>'
        related[f"{kind}s", f"{kind}s.xml"] = part(f"w:{kind}s", note)
    return word_file("".join(body), related)


def cell(address, text):
    return f'<c r="{address}" t="inlineStr"><is><t>{text}</t></is></c>'


def workbook(sheet, more=None):
    parts = {
        "xl/workbook.xml": part("workbook", '<sheets><sheet name="zqsheet" sheetId="1" r:id="r0"/></sheets>'),
        "xl/_rels/workbook.xml.rels": relations(("worksheet", "worksheets/sheet.xml")),
        "xl/worksheets/sheet.xml": part("worksheet", sheet),
    }
    return package("xl/workbook.xml", "spreadsheetml.sheet", parts | (more or {}))


def excel():
    rows = f'<row r="1">{cell("A1", "zqspan")}{cell("B1", "zqupper")}</row>'
    rows += (
        f'<row r="2">{cell("B2", "zqlower")}</row><row r="3"><c r="B3"><f>SUM(zqformula)</f><v/></c></row>'
    )
    margins = "<oddHeader>&amp;L&amp;12zqheader</oddHeader><firstFooter>&amp;Czqfooter &amp;P</firstFooter>"
    sheet = f'<sheetData>{rows}</sheetData><mergeCells><mergeCell ref="A1:A2"/></mergeCells>'
    notes = '<comment ref="B3"><text><t>zqnote</t></text></comment>'
    notes += '<comment ref="F9"><text><t>zqstray</t></text></comment>'
    thread = '<threadedComment ref="B3"><text>zqnote</text></threadedComment>'
    thread += '<threadedComment ref="B3"><text>zqreply</text></threadedComment>'
    box = f"<x:twoCellAnchor><x:sp><x:txBody>{drawn('zqbox')}</x:txBody></x:sp></x:twoCellAnchor>"
    more = {
        "xl/worksheets/_rels/sheet.xml.rels": relations(
            ("comments", "../notes.xml"), ("threadedComment", "../thread.xml"), ("drawing", "/xl/drawing.xml")
        ),
        "xl/notes.xml": part("comments", f"<commentList>{notes}</commentList>"),
        "xl/thread.xml": part("ThreadedComments", thread),
        "xl/drawing.xml": part("x:wsDr", box),
        "xl/_rels/drawing.xml.rels": relations(("chart", "chart.xml")),
        "xl/chart.xml": chart(),
    }
    return workbook(f"{sheet}<headerFooter>{margins}</headerFooter>", more)


def powerpoint():
    def shape(text, role=""):
        placeholder = f'<p:ph type="{role}"/>' if role else ""
        properties = f"<p:nvSpPr><p:nvPr>{placeholder}</p:nvPr></p:nvSpPr>"
        return f"<p:sp>{properties}<p:txBody>{drawn(text)}</p:txBody></p:sp>"

    def slide(tag, *shapes):
        return part(tag, f"<p:cSld><p:spTree>{''.join(shapes)}</p:spTree></p:cSld>")

    frame = '<a:graphic><a:graphicData><c:chart r:id="r0"/></a:graphicData></a:graphic>'
    frame = f"<p:graphicFrame>{frame}</p:graphicFrame>"
    group = f"<p:grpSp>{shape('zqgrouped')}</p:grpSp>"
    parts = {
        "ppt/presentation.xml": part(
            "p:presentation", '<p:sldIdLst><p:sldId id="256" r:id="r0"/></p:sldIdLst>'
        ),
        "ppt/_rels/presentation.xml.rels": relations(("slide", "slide.xml")),
        "ppt/slide.xml": slide("p:sld", shape("zqtitle", "title"), shape("zqfooter", "ftr"), group, frame),
        "ppt/_rels/slide.xml.rels": relations(
            ("chart", "chart.xml"),
            ("notesSlide", "notes.xml"),
            ("comments", "comments.xml"),
            ("slideLayout", "layout.xml"),
        ),
        "ppt/chart.xml": chart(),
        "ppt/notes.xml": slide("p:notes", shape("zqnotes", "body")),
        "ppt/comments.xml": part("p:cmLst", "<p:cm><p:text>zqcomment</p:text></p:cm>"),
        "ppt/layout.xml": slide("p:sldLayout", shape("zqlayout"), shape("Click to edit", "title")),
    }
    return package("ppt/presentation.xml", "presentationml.presentation", parts)


def open_document(kind, body):
    def content(inner):
        inner = f"<office:body>{inner}</office:body>"
        return f"<office:document-content {OPEN_NAMES}>{inner}</office:document-content>"

    margins = "<style:header><text:p>zqheader</text:p></style:header>"
    margins += "<style:footer><text:p>zqfooter</text:p></style:footer>"
    master = f"<office:master-styles><style:master-page>{margins}</style:master-page></office:master-styles>"
    title = "<chart:chart><chart:title><text:p>zqchart</text:p></chart:title></chart:chart>"
    parts = {
        "mimetype": f"application/vnd.oasis.opendocument.{kind}",
        "content.xml": content(f"<office:{kind}>{body}</office:{kind}>"),
        "styles.xml": f"<office:document-styles {OPEN_NAMES}>{master}</office:document-styles>",
        "Object 1/content.xml": content(title),
    }
    return zipped(parts)


OPEN_COMMENT = (
    "<office:annotation><dc:creator>zqauthor</dc:creator><text:p>zqcomment</text:p></office:annotation>"
)
OPEN_SHAPES = (
    "<draw:frame><draw:text-box><text:p>zqbox</text:p></draw:text-box></draw:frame>"
    "<draw:custom-shape><text:p>zqshape</text:p></draw:custom-shape>"
    '<draw:frame><draw:object xlink:href="./Object 1"/></draw:frame>'
)


def open_text():
    form = '<form:checkbox form:id="a" form:label="zqticked" form:current-state="checked"/>'
    form += '<form:checkbox form:id="b" form:label="zqunticked"/>'
    form += '<form:text form:id="c" form:current-value="zqanswer"/>'
    controls = "".join(f'<draw:control draw:control="{key}"/>' for key in "abc")
    note = "<text:note><text:note-body><text:p>zqfootnote</text:p></text:note-body></text:note>"
    body = f"<text:p>zqbody {OPEN_COMMENT}{note}{OPEN_SHAPES}</text:p><text:p>{controls}</text:p>"
    return open_document("text", f"<office:forms><form:form>{form}</form:form></office:forms>{body}")


def open_spreadsheet():
    rows = [
        '<table:table-cell table:number-rows-spanned="2"><text:p>zqspan</text:p></table:table-cell>'
        "<table:table-cell><text:p>zqupper</text:p></table:table-cell>",
        "<table:covered-table-cell/><table:table-cell><text:p>zqlower</text:p></table:table-cell>",
        f'<table:table-cell table:formula="of:=SUM(zqformula)"/>'
        f"<table:table-cell>{OPEN_COMMENT}</table:table-cell>",
    ]
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    return open_document(
        "spreadsheet", f"<table:table><table:shapes>{OPEN_SHAPES}</table:shapes>{table}</table:table>"
    )


def open_slides():
    notes = "<draw:frame><draw:text-box><text:p>zqnotes</text:p></draw:text-box></draw:frame>"
    page = (
        f"<draw:page>{OPEN_SHAPES}{OPEN_COMMENT}<presentation:notes>{notes}</presentation:notes></draw:page>"
    )
    return open_document(
        "presentation", f"<presentation:footer-decl>zqdeclared</presentation:footer-decl>{page}"
    )


def rtf():
    def field(settings, kind="FORMCHECKBOX"):
        return r"{\field{\*\fldinst " + kind + r" {\*\formfield{" + settings + r"}}}{\fldrslt }}"

    pieces = [
        r"{\rtf1\ansi{\header\pard zqheader\par}{\footerf\pard zqfooter\par}",
        r"zqbody {\*\annotation\pard zqcomment}{\footnote zqfootnote} 10{\super 4}\par",
        r"{\shp{\*\shpinst{\shptxt zqbox\par}}}",
        field(r"\fftype1\ffres25\ffdefres1") + r"zqticked\par",
        field(r"\fftype1\ffres0\ffdefres1") + r"zqunticked\par",
        field(r"\fftype2\ffres1{\*\ffl No}{\*\ffl zqchoice}", "FORMDROPDOWN") + r"\par}",
    ]
    return "".join(pieces).encode()


def book():
    drawing = '<svg xmlns="http://www.w3.org/2000/svg"><text>zqlabel</text></svg>'
    return epub(
        f"<p>zqbody</p><aside>zqaside</aside><figure>{drawing}<figcaption>zqcaption</figcaption></figure>"
    )


def web_page():
    return (
        b"<!DOCTYPE html><title>zqtitle</title><header>zqheader</header><main><p>zqbody</p>"
        b"<input value=zqanswer><textarea>zqarea</textarea>"
        b"<select><option>No<option selected>zqchoice</select>"
        b"<input type=checkbox checked>zqticked <input type=radio>zqunticked <button>zqbutton</button>"
        b"<svg><text>zqlabel</text></svg><details><summary>zqsummary</summary>zqdetails</details>"
        b"<table><tr><td rowspan=2>zqspan<td>zqupper<tr><td>zqlower</table></main><footer>zqfooter</footer>"
    )


def old_word():
    return doc("zqbody 104", "zqheader", "zqcomment", "zqbox", raised=range(9, 10))


def old_excel():
    def record(kind, content=b""):
        return struct.pack("<HH", kind, len(content)) + content

    def start(kind):
        return record(0x809, struct.pack("<HH12x", 0x600, kind))

    def string(text):
        return struct.pack("<HB", len(text), 0) + text.encode()

    end = record(0x0A)
    sheet = start(0x10) + record(0x14, string("&Czqheader")) + record(0x204, bytes(6) + string("zqcell"))
    sheet += record(0x1B6, bytes(18)) + record(0x3C, b"\0zqnote") + end
    listed = record(0x85, struct.pack("<IHBB", 37, 0, 1, 0) + b"A")
    return compound({"Workbook": start(5) + listed + end + sheet})


def outlook():
    inner = outlook_storage(24, {0x37: "zqforwarded", 0x1000: "zqinner"})
    storages = {
        "__recip_version1.0_#00000000": outlook_storage(8, {0x3001: "zqcopied", 0xC15: 2}),
        "__attach_version1.0_#00000000": outlook_storage(8, {0x3707: "zqname.txt", 0x3701: b"zqattached"}),
        "__attach_version1.0_#00000001": outlook_storage(8, {0x3705: 5}, **{"__substg1.0_3701000D": inner}),
    }
    return compound(
        outlook_storage(
            32, {0x37: "zqsubject", 0x1000: "zqbody", 0xC1A: "zqsender", 0xC1F: "a@b.c"}, **storages
        )
    )


def contact():
    return (
        b"BEGIN:VCARD\r\nVERSION:3.0\r\nFN:zqname\r\nN:zqfamily;zqgiven;;;\r\nORG:zqfirm;zqunit\r\n"
        b"item1.ADR;TYPE=HOME:;;zqstreet;zqtown;;;\r\nitem1.X-ABLabel:zqlabel\r\nNOTE:zqnote\\n zqmore\r\n"
        b"X-PET:zqcustom\r\nEND:VCARD\r\n"
    )


def calendar():
    return (
        b"BEGIN:VCALENDAR\nX-WR-CALNAME:zqcalendar\nBEGIN:VEVENT\nSUMMARY:zqsummary\nLOCATION:zqplace\n"
        b"ATTENDEE;CN=zqguest:mailto:zqaddress@example.com\nX-ALT-DESC;FMTTYPE=text/html:<p>zqrich</p>\n"
        b"BEGIN:VALARM\nDESCRIPTION:zqalarm\nEND:VALARM\nEND:VEVENT\nBEGIN:VTODO\nSUMMARY:zqtask\nEND:VTODO\n"
        b"END:VCALENDAR\n"
    )
