//! Pictures, Markdown, tables and documents, on the page and in `diff` and `grep`.

use super::{ENTER, own_page};
use crate::support::Scratch;
use crate::support::browser::Browser;

/// `office FILE TEXT` makes a document of the kind that the name says.
const OFFICE: &str = r#"
office() (
    out=$PWD/$1; cd $(mktemp -dp $TOP); part() { mkdir -p $(dirname $1); cat >$1; }
    open='xmlns:office="urn:oasis:names:tc:opendocument:xmlns:office:1.0" xmlns:text="urn:oasis:names:tc:opendocument:xmlns:text:1.0"'
    case $1 in
    *.docx) part word/document.xml <<<"<w:document xmlns:w='w'><w:body><w:p><w:r><w:t>Total: </w:t></w:r>
        <w:del><w:r><w:t>struck</w:t></w:r></w:del><w:r><w:t>$2</w:t></w:r></w:p></w:body></w:document>" ;;
    *.odt) part content.xml <<<"<office:text $open><text:p>Total:<text:s/><text:span>$2</text:span></text:p></office:text>" ;;
    *.xlsx)
        part xl/workbook.xml <<<"<workbook xmlns:r='r'><sheets><sheet name='May' r:id='a'/></sheets></workbook>"
        part xl/_rels/workbook.xml.rels <<<"<Relationships><Relationship Id='a' Type='http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet' Target='worksheets/1.xml'/></Relationships>"
        part _rels/.rels <<<"<Relationships><Relationship Id='a' Type='http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument' Target='xl/workbook.xml'/></Relationships>"
        part xl/worksheets/1.xml <<<"<worksheet><sheetData><row r='1'><c r='A1' t='inlineStr'><is><t>Total: $2</t></is></c></row></sheetData></worksheet>" ;;
    esac
    zip -qr - . >../zipped; cat ../zipped >$out
)"#;

#[test]
fn documents_are_compared_and_searched_as_text() {
    let scratch = Scratch::mounted();
    let printer = Browser::new(&scratch);
    for amount in ["forty", "sixty"] {
        printer.print(&format!("<p>Total: {amount}"), "mnt/a.pdf");
        scratch.sh(&format!(
            "{OFFICE}\nfor kind in docx odt xlsx; do office mnt/a.$kind {amount}; done"
        ));
    }
    drop(printer);
    let (browser, _server) = own_page(&scratch, "#/");
    for name in ["a.pdf", "a.docx", "a.odt", "a.xlsx"] {
        scratch.sh(&format!(
            r#"annal diff mnt/{name}@@prev >said || true
            same "$(grep '^| [-+]' said | xargs)" "| -Total: forty | +Total: sixty"
            annal grep --history 'Total: forty' mnt/{name} | grep -q 'Total: forty$'"#
        ));
        browser.go(&format!("#/{name}"));
        browser.shows("h1", name);
        browser.click("(//option[starts-with(., 'Compare with version')])[1]");
        browser.shows(".sides :is(del, ins)", "forty|sixty");
    }
    browser.look_at("document");
    browser.press(&format!("/forty{ENTER}"));
    browser.until("document.querySelectorAll('.results mark').length === 4");
    browser.click("//a[.='a.pdf']");
    browser.shows(".marked td", "Total: forty");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn a_hostile_document_stays_text_or_is_refused() {
    let scratch = Scratch::mounted();
    scratch.sh(&format!(
        r#"{OFFICE}
        office mnt/markup.docx '&lt;img src=x onerror=attacked=1&gt;'; head -c 90 mnt/markup.docx >mnt/cut.docx
        office mnt/deep.odt "$(printf '<a>%.0s' {{1..200000}})$(printf '</a>%.0s' {{1..200000}})"
        office mnt/bomb.docx small; mkdir word; head -c 700M /dev/zero >word/document.xml; zip -q1 - word/document.xml >bomb; rm -r word
        cat bomb >mnt/bomb.docx; annal diff mnt/bomb.docx@@prev >said || true; grep -q 'its text cannot be read' said
        fails 'damaged or has a password' annal grep --history Total mnt/cut.docx
        printf '%s\n' '<script>attacked=1</script>' '' '[a](javascript:attacked=1) <img src=x onerror=attacked=1>' \
            '![b](https://tracker.example/pixel) [c](data:text/html,x)' >mnt/a.md
        printf '>%.0s' {{1..100000}} >mnt/deep.md; echo 'a,"<img src=x onerror=attacked=1>"' >mnt/a.csv"#
    ));
    let (browser, _server) = own_page(&scratch, "#/markup.docx");
    let attack = "<img src=x onerror=attacked=1>";
    browser.shows(".code td", &format!("Total: {attack}"));
    for (name, why) in [
        ("cut.docx", "damaged"),
        ("bomb.docx", "512 MiB"),
        ("deep.odt", "cannot be read"),
    ] {
        browser.go(&format!("#/{name}"));
        browser.shows("h1", name);
        browser.until(&format!(
            "document.querySelector('main .trouble').textContent.includes('{why}')"
        ));
    }
    browser.go("#/deep.md");
    browser.until("document.querySelectorAll('blockquote').length === 64");
    browser.go("#/a.csv");
    browser.shows(".sheet th", &format!("a|{attack}"));
    browser.go("#/a.md");
    browser.shows(".prose p", &format!("a {attack} b c"));
    browser.shows(".prose a", "b");
    browser.until("!window.attacked && !document.querySelector('main img, main script')");
    assert_eq!(browser.errors(), [""; 0]);
}

#[test]
fn pictures_markdown_and_tables_are_shown_side_by_side() {
    let scratch = Scratch::mounted();
    scratch.sh(r#"cd mnt; mkdir d; for width in 200 300; do
            echo "<svg xmlns='http://www.w3.org/2000/svg' width='$width' height='120'><circle cx='90' cy='60' r='50' fill='teal'/></svg>" >d/map.svg
            printf '\xef\xbb\xbf# Site %s\r\n\r\n- *dry* at `noon`\r\n\r\n![map](map.svg)\r\n' $width >d/notes.md
            printf 'site;depth\r\n"a;b";%s,5\r\n' $width | iconv -t utf-16 >d/depths.csv
        done"#);
    let (browser, _server) = own_page(&scratch, "#/d/map.svg?against=1");
    let widths = "[...document.querySelectorAll('.pair img')].map(image => image.naturalWidth).join() === '200,300'";
    browser.until(widths);
    browser.look_at("pictures");
    browser.go("#/d/notes.md");
    browser.shows(".prose :is(h1, em, code)", "Site 300|dry|noon");
    browser.click("//option[.='Compare with version 1']");
    browser.click("//a[.='Side by side']");
    browser.shows(".pair .prose h1", "Site 200|Site 300");
    browser.until(widths);
    browser.look_at("markdown");
    browser.go("#/d/depths.csv");
    browser.shows(".sheet :is(th, td)", "site|depth|a;b|300,5");
    browser.look_at("table");
    assert_eq!(browser.errors(), [""; 0]);
}
