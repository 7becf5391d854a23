//! An actix-web application with two workers and a status route. It calls its own routes once and exits.

use actix_web::{App, HttpResponse, HttpServer, error::ErrorServiceUnavailable as unavailable, web};
use understudy::{Addr, Complete, Config, GetStatus, Router, Understudy, testing::FakeProvider};

async fn ask(router: web::Data<Addr<Router>>, question: String) -> actix_web::Result<String> {
    let reply = router.send(Complete::new("chat").user(question)).await.map_err(unavailable)?.map_err(unavailable)?;
    Ok(reply.text().into())
}

async fn status(router: web::Data<Addr<Router>>) -> actix_web::Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(router.send(GetStatus).await.map_err(unavailable)?))
}

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let provider = FakeProvider::start("primary")?;
    let system = Understudy::start(Config::new().provider(provider.config()))?;

    let server = HttpServer::new(move || {
        // Each worker gets a Router on its own thread. Health and limits stay shared.
        let router = web::Data::new(system.worker_router());
        App::new().app_data(router).route("/ask", web::post().to(ask)).route("/status", web::get().to(status))
    });
    // Without this flag, a client that leaves would not cancel its call.
    let server = server.workers(2).h1_allow_half_closed(false).bind("127.0.0.1:0")?;
    let base = format!("http://{}", server.addrs()[0]);
    actix_rt::spawn(server.run());

    let client = awc::Client::new();
    let answer = client.post(format!("{base}/ask")).send_body("Hello").await?.body().await?;
    let status = client.get(format!("{base}/status")).send().await?.body().await?;
    println!("{}\n{}", str::from_utf8(&answer)?, str::from_utf8(&status)?);
    Ok(())
}
