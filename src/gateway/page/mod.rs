//! The status page. It holds no data of its own: it asks `/status`, with the key if there is one.

use actix_web::{HttpResponse, http::StatusCode};

const PAGE: &str = include_str!("page.html");
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; \
    img-src data:; frame-ancestors 'none'";

#[derive(PartialEq)]
pub(super) enum Variant {
    Plain,
    /// With buttons that break and mend the fake providers.
    Demo,
}

/// Without the key it is still sent, as the body of a 401, so that it can ask for it.
pub(super) fn page(status: StatusCode, variant: Variant) -> HttpResponse {
    let page = PAGE.replace("/* style */", include_str!("page.css")).replace("/* script */", include_str!("page.js"));
    let page = if variant == Variant::Demo { page.replace("<body>", "<body data-demo=\"yes\">") } else { page };
    HttpResponse::build(status)
        .content_type("text/html; charset=utf-8")
        .insert_header(("content-security-policy", POLICY))
        .body(page)
}
