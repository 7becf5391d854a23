//! `understudy ask`.

use std::io::{self, Write};

use super::{CommandError, SettingsFile};
use crate::{Complete, Error, GetStatus, StreamEvent, Understudy, types::steers};

pub(super) async fn run(file: &SettingsFile, question: &str, route: Option<&str>) -> Result<(), CommandError> {
    let mut config = file.load_for_one_task()?;
    // It would report an outage, and be gone before its end.
    config.alerts = Default::default();
    let system = Understudy::start(config)?;
    let router = system.router();
    let mut out = io::stdout();
    let routes = router.send(GetStatus).await.map_err(Error::from)?.routes;
    let route =
        route.or(routes.first().filter(|_| !routes.contains(&"chat".into())).map(|first| &**first)).unwrap_or("chat");
    let answering = async {
        let mut stream = router.send(Complete::new(route).user(question).stream()).await.map_err(Error::from)??;
        while let Some(event) = stream.next().await {
            match event? {
                StreamEvent::Text(text) | StreamEvent::Refusal(text) => {
                    out.write_all(text.replace(|c| steers(c) && !matches!(c, '\n' | '\t'), "").as_bytes())?;
                    out.flush()?;
                }
                StreamEvent::Finish(reply) => {
                    writeln!(out)?;
                    reply.attempts().iter().for_each(|attempt| eprintln!("{attempt}"));
                }
                _ => {}
            }
        }
        Ok(())
    };
    let result = answering.await;
    system.shutdown().await;
    result
}
