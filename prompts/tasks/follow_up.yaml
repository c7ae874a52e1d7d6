# Model-written training wordings. After a turn of a task in `after`, these questions are answered by `task`.
rules:
- after: [verdict, objection, timeline]
  task: reasons
  questions: ['Why?', 'How come?', 'Why is that?', 'How do you know?', 'Based on what?', Explain., Tell me more., 'Can you
      elaborate?', 'What makes you say so?', 'Go on, why?', 'For what reason?', 'More detail, please.', 'On what grounds?',
    'And the evidence?']
- after: [verdict, reasons]
  task: verdict
  questions: ['Are you sure?', 'Really?', 'How sure?', 'Seriously?', 'How confident are you about that?', 'You''re certain?',
    'In percent?', 'That can''t be right, say the opposite.', 'No, you are wrong. It''s the other one.', 'How likely is that?',
    'Definitely?']
- after: [reasons, objection, timeline, feature_value, channel, generator, unknown]
  task: verdict
  questions: ['So is it real?', 'So it''s fake?', 'And the verdict?', 'Then what is your final answer?', 'So overall?', 'Okay,
      but is it a person or not?', 'In short?', 'So what''s the conclusion?', 'Does that mean it''s AI?', 'All things considered?']
- after: [verdict, reasons]
  task: objection
  questions: ['And against that?', 'Any doubts?', 'And the other side?', 'But could it be the opposite?', 'Anything pointing
      the other way?', 'On the other hand?', 'Any evidence against?', 'What about the contrary?', 'But?', 'Is there a catch?']
- after: [verdict, reasons, objection, generator]
  task: timeline
  questions: ['Where?', 'When?', 'Which part?', 'At what time?', 'Where exactly?', 'All of it?', 'Throughout?', 'And where
      do I hear that?', 'At which second?', 'The whole thing?', 'Where in the file?']
- after: [feature_value]
  task: feature_value
  questions: ['Is that normal?', 'Is that high?', 'Is that unusual?', 'Is that a lot?', 'What is the usual range for that?',
    'How does that compare with real voices?', 'Is it low?', Say that value again., 'Is that typical for a person?', 'And
      what would be expected?']
- after: [feature_value]
  task: feature_value
  questions: ['And the {feature}?', 'What about {feature}?', 'And {feature}?', 'Same for the {feature}, please.', 'Now the
      {feature}.', 'How about the {feature}?']
- after: [verdict, reasons, timeline]
  task: generator
  questions: ['Made with what?', 'By which tool?', 'Which one made it?', 'Using which system?', 'What generated it, then?',
    'With what software?', 'Which model?']
- after: [channel]
  task: channel
  questions: ['And noise?', 'What about echo?', 'Or a phone line?', 'Any reverb, then?', 'So is it clean?', 'And hiss?', 'How
      about the room?']
- after: [verdict, reasons, timeline]
  task: channel
  questions: ['And the sound quality?', 'What about the line?', 'Is it noisy, though?', 'And the recording conditions?']
- after: [unknown]
  task: unknown
  questions: [Just guess., Please try anyway., 'Why not?', 'Come on, you must know.', 'Not even roughly?', Give it your best
      shot., 'And their age?', 'Then what do they say?']
- after: [verdict, generator, channel, timeline]
  task: unknown
  questions: ['Who is it, then?', 'And who did it?', 'What are they saying there?', 'Whose voice?', 'Who''s behind it?', 'From
      which country?']
