//! Prints an answer as it comes. The first stream breaks off, and the backup starts afresh.

use std::{io::Write, time::Duration};

use understudy::{
    Complete, Config, StreamEvent, Understudy,
    testing::{Behaviour, FakeProvider},
};

#[actix_rt::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let primary = FakeProvider::start("primary")?;
    let backup = FakeProvider::start("backup")?;
    let answer = Behaviour::answer("The show must go on, whoever is on stage.").pace(Duration::from_millis(60));
    primary.set(answer.clone().cut_after(3));
    backup.set(answer);
    let router = Understudy::start(Config::new().provider(primary.config()).provider(backup.config()))?.router();

    let mut stream = router.send(Complete::new("chat").user("A motto, please.").stream().restart_on_cut()).await??;
    while let Some(event) = stream.next().await {
        match event? {
            StreamEvent::Text(text) => print!("{text}"),
            StreamEvent::Restart { provider } => println!("[cut; {provider} starts again]"),
            StreamEvent::Finish(reply) => {
                println!("\n({} tokens from {})", reply.usage().output_tokens, reply.provider())
            }
            _ => {}
        }
        std::io::stdout().flush()?;
    }
    Ok(())
}
