def uneven(completion_ids):
    return [sum(ids) % 3 for ids in completion_ids]
