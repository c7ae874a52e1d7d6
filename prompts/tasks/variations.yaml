# Phrases that are added to training questions, and that do not change the answer.
closings: [Thanks!, Please., Keep it short., I need to know., If you can., Thank you., It's urgent., Be precise., I'm worried.]
openings: [Hi!, 'Hello,', Okay., 'Quick question:', I have to know., One more thing., I'm a journalist., This is for a fraud
    case., My bank forwarded this call., I found this online., Listen to the clip., 'Hmm,', 'So,', Thanks., 'Be honest:',
  A friend sent me this voice note., I'm not an expert., Please help., 'Just curious,', 'For the record:']
