//! Which targets of its route a request may use, and in what order.

use super::{Route, Router};
use crate::{
    api::Options,
    policy::request::{Candidate, Choice, order},
    types::{Api, Error, one_line},
    wire::Request,
};

impl Router {
    /// The targets that the request allows, best first.
    pub(in crate::actors) fn candidates(
        &mut self,
        route: &Route,
        request: &Request,
        options: &Options,
    ) -> Result<Vec<Candidate>, Error> {
        let table = &self.context.table;
        for name in options.providers.iter().flatten() {
            table.provider(name)?;
        }
        let allowed = route.targets.iter().enumerate().filter(|(index, target)| {
            options.allows(&target.settings().name) && options.target.is_none_or(|only| only == *index)
        });
        let mut choices: Vec<_> = allowed
            .map(|(index, target)| Choice {
                index,
                name: &target.settings().name,
                priority: target.rules.priority,
                weight: target.rules.weight,
                health: self.unhealthy.health_of(target, &request.model),
                latency: target.provider.latency(),
                in_flight: target.provider.in_flight(),
            })
            .collect();
        if choices.is_empty() {
            let model = one_line(&request.model);
            return Err(Error::invalid(format!("none of the providers that the request allows serves `{model}`")));
        }
        if request.api == Api::Embeddings {
            keep_same_embedding_model(&mut choices, route, request)?;
        }
        order(&mut choices, table.settings.config.routing.balance, options.affinity.as_deref(), &mut self.rng);
        let candidate = |choice: &Choice| {
            let latency = Some(choice.latency).filter(|latency| !latency.is_zero());
            let target = &route.targets[choice.index];
            let candidate = Candidate::new(choice.index, target.settings(), latency);
            if target.rules.is_last_resort { candidate.into_last_resort() } else { candidate }
        };
        Ok(choices.iter().map(candidate).collect())
    }
}

/// Keeps the targets that have embeddings, and the same model as the first of them. Vectors of two models do not mix.
fn keep_same_embedding_model(choices: &mut Vec<Choice>, route: &Route, request: &Request) -> Result<(), Error> {
    let identity = |choice: &Choice| {
        let target = &route.targets[choice.index];
        target.settings().identity_of(target.model_for(&request.model))
    };
    choices.retain(|choice| route.targets[choice.index].settings().api_for(request.api).is_some());
    // The first by the settings alone, since the model must not change with health or chance.
    let Some(first) = choices.iter().min_by_key(|choice| (choice.priority, choice.index)).map(identity) else {
        let model = one_line(&request.model);
        return Err(Error::invalid(format!("no provider of `{model}` has the endpoint `{}`", request.api.path())));
    };
    choices.retain(|choice| identity(choice) == first);
    Ok(())
}
