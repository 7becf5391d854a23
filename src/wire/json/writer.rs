//! Writes JSON straight into a buffer, from values that are often JSON text already.

use core::fmt::NumBuffer;
use std::ops::Range;

pub(crate) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    needs_comma: bool,
    depth: usize,
    /// Where each name of the outermost object is, without its quotes. It is kept only if it is wanted.
    pub(super) names: Option<Vec<Range<usize>>>,
}

impl<'a> Writer<'a> {
    /// Appends to `out`.
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, needs_comma: false, depth: 0, names: None }
    }

    /// The JSON text that `write` makes.
    pub fn to_string(write: impl FnOnce(&mut Writer)) -> String {
        let mut out = Vec::new();
        write(&mut Writer::new(&mut out));
        String::from_utf8_lossy_owned(out)
    }

    /// Begins a field, whose value must follow. The name is given escaped.
    #[inline]
    pub fn key(&mut self, name: &str) -> &mut Self {
        self.escaped(name);
        if let Some(names) = &mut self.names
            && self.depth == 1
        {
            let end = self.out.len() - 1;
            names.push(end - name.len()..end);
        }
        self.out.push(b':');
        self.needs_comma = false;
        self
    }

    /// A value that is JSON text already.
    pub fn raw(&mut self, json: &str) {
        self.begin_value().extend_from_slice(json.as_bytes());
    }

    /// A field whose value is JSON text already, if there is one.
    pub fn optional(&mut self, name: &str, json: Option<&str>) {
        if let Some(json) = json {
            self.key(name).raw(json);
        }
    }

    /// A string that is escaped already.
    #[inline]
    pub fn escaped(&mut self, text: &str) {
        let out = self.begin_value();
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    }

    /// A string made of escaped pieces, with `separator` between each two.
    pub fn joined<'p>(&mut self, pieces: impl IntoIterator<Item = &'p str>, separator: &str) {
        let out = self.begin_value();
        out.push(b'"');
        for (index, piece) in pieces.into_iter().enumerate() {
            if index > 0 {
                out.extend_from_slice(separator.as_bytes());
            }
            out.extend_from_slice(piece.as_bytes());
        }
        out.push(b'"');
    }

    /// A string that is still to be escaped.
    pub fn text(&mut self, text: &str) {
        json_escape_simd::escape_into(text, self.begin_value());
    }

    pub fn number(&mut self, number: u64) {
        self.raw(number.format_into(&mut NumBuffer::new()));
    }

    pub fn bool(&mut self, value: bool) {
        self.raw(if value { "true" } else { "false" });
    }

    pub fn object(&mut self, fields: impl FnOnce(&mut Self)) {
        self.container(b'{', b'}', fields);
    }

    /// An object that begins with its `type`.
    pub fn typed(&mut self, kind: &str, fields: impl FnOnce(&mut Self)) {
        self.object(|out| {
            out.key("type").escaped(kind);
            fields(out);
        });
    }

    pub fn array(&mut self, items: impl FnOnce(&mut Self)) {
        self.container(b'[', b']', items);
    }

    fn container(&mut self, opener: u8, closer: u8, members: impl FnOnce(&mut Self)) {
        self.begin_value().push(opener);
        self.needs_comma = false;
        self.depth += 1;
        members(self);
        self.depth -= 1;
        self.out.push(closer);
        self.needs_comma = true;
    }

    fn begin_value(&mut self) -> &mut Vec<u8> {
        if self.needs_comma {
            self.out.push(b',');
        }
        self.needs_comma = true;
        self.out
    }
}
